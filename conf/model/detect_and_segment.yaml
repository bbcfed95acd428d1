_target_: muster.tasks.grounded_caption.DetectAndSegment
detector: facebook/detr-resnet-50
segmenter: facebook/sam-vit-base
threshold: 0.7 # the least score of a box that is mentioned
