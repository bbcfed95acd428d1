_target_: muster.tasks.vision.load_detector
name: facebook/detr-resnet-50 # on the Hugging Face Hub, or a folder
image_size: null # in place of the model's own, such as {shortest_edge: 480, longest_edge: 800}
