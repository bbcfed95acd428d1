_target_: toy.perceptron
width: 32
