"""Take training state apart, keep it on disk or in other ranks, and put it back."""
