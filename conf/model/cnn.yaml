_target_: muster.tasks.digits.SmallCNN
width: 16
dropout: 0.0
