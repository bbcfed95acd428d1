_target_: muster.tasks.region_caption.load_captioner
name: null # an image-to-text model on the Hugging Face Hub, or a folder
# Without a name these two are joined, and need training.
encoder: facebook/dinov2-small
decoder: distilbert/distilgpt2
