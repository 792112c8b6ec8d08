"""What Regent knows of Hugging Face's models."""
