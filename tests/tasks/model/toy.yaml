_target_: toy.Net
rough: false # dropout and BatchNorm
branches: false # a layer that one sample uses, and a parameter that none does
tied: false
transposed: false # a weight that is not contiguous, as in a channels-last model
ballast: 0 # further numbers to train and save
