"""Inputs for the models. Rows differ in length, so the ranks count different numbers of labels."""

import torch

from tests.zoo.configs import HEAD, IMAGE, LENGTH, MELS, WIDTH

ROWS = 4
IGNORED = -100


def padding_mask(length=LENGTH):
    lengths = torch.tensor([[12], [9], [8], [7]]) * length // 12
    return (torch.arange(length) < lengths).long()


def tokens():
    """No special token is among them."""
    return torch.randint(8, 90, (ROWS, LENGTH))


def pixels(size=IMAGE):
    return torch.randn(ROWS, 3, size, size)


def classes():
    return torch.tensor([1, 0, IGNORED, 1])


def targets():
    return tokens().masked_fill(padding_mask() == 0, IGNORED)


def text(config):
    ids, mask = tokens(), padding_mask()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, IGNORED)}


def classified_text(config):
    return text(config) | {"labels": classes()}


def translation(config):
    return text(config) | {"labels": targets()[:, :10].flip(0)}


def codebooks(config):
    count = config.num_codebooks
    return {
        "input_ids": tokens().repeat_interleave(count, 0),
        "attention_mask": padding_mask(),
        "labels": torch.stack([targets() for _ in range(count)], -1),
    }


def drafts(config):
    """What the main model gives its assistant in speculative decoding."""
    shape = (ROWS, config.text_config.num_key_value_heads, LENGTH, HEAD)
    return {
        "inputs_embeds": torch.randn(ROWS, LENGTH, 2 * config.backbone_hidden_size),
        "attention_mask": padding_mask(),
        "shared_kv_states": {
            kind: (torch.randn(shape), torch.randn(shape))
            for kind in config.text_config.layer_types
        },
        "labels": targets(),
    }


def images(config):
    return {"pixel_values": pixels(getattr(config, "image_size", 2 * IMAGE)), "labels": classes()}


def segmented_images(config):
    labels = torch.randint(2, (ROWS, 2 * IMAGE, 2 * IMAGE))
    outside = padding_mask(2 * IMAGE)[:, None] == 0
    labels.masked_fill_(outside, config.semantic_loss_ignore_index)
    return {"pixel_values": pixels(2 * IMAGE), "labels": labels}


def waves(config):
    labels = torch.randint(1, config.vocab_size, (ROWS, 6)).masked_fill(
        padding_mask(6) == 0, IGNORED
    )
    mask = padding_mask(480)
    return {"input_values": torch.randn(ROWS, 480) * mask, "attention_mask": mask, "labels": labels}


def spectrograms(config):
    frames = 2 * config.max_source_positions
    return {"input_features": torch.randn(ROWS, MELS, frames), "labels": targets()}


def classified_spectrograms(config):
    return {"input_values": torch.randn(ROWS, config.max_length, MELS), "labels": classes()}


def captions(config):
    return text(config) | {"pixel_values": pixels()}


def pairs(config):
    """The contrastive loss compares each row with every other, so with other ranks' too."""
    ids, mask = tokens(), padding_mask()
    ids[torch.arange(ROWS), mask.sum(1) - 1] = config.text_config.eos_token_id
    return {"input_ids": ids, "attention_mask": mask, "pixel_values": pixels(), "return_loss": True}


def prompts(config):
    """Each row's first four tokens stand for its image."""
    batch = text(config) | {"pixel_values": pixels()}
    batch["input_ids"][:, :4] = config.image_token_id
    batch["labels"][:, :4] = IGNORED
    return batch


def latents(name="sample", **others):
    return {
        name: torch.randn(ROWS, 4, 8, 8),
        "timestep": torch.randint(1000, (ROWS,)),
        "labels": torch.randn(ROWS, 4, 8, 8),
    } | others


def noise(config):
    return latents()


def noise_and_text(config):
    states = torch.randn(ROWS, LENGTH, WIDTH)
    return latents(encoder_hidden_states=states, encoder_attention_mask=padding_mask())


def noise_and_pooled_text(config):
    states, pooled = torch.randn(ROWS, LENGTH, WIDTH), torch.randn(ROWS, WIDTH)
    return latents("hidden_states", encoder_hidden_states=states, pooled_projections=pooled)


def reconstruction(config):
    sample = pixels()
    return {"sample": sample, "labels": sample.clone()}
