_target_: glamm.RedBlocks
