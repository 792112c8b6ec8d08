"""All that Regent knows of Transformers and the libraries around it, none of which it requires."""
