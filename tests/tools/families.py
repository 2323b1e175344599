"""Tiny models of transformers' families, with random weights."""

import torch
from safetensors.torch import load_file

TEXT = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
TOKENS = torch.tensor([[3, 9, 4, 17, 8]])
PIXELS = torch.linspace(-1, 1, 192).view(1, 3, 8, 8)
WITH_IMAGE = {"input_ids": torch.tensor([[3, 39, 39, 39, 39, 8]]), "pixel_values": PIXELS}

# More than ten experts, since "10" comes before "2" in a sorted file.
FAMILIES = {
    "llama": ("LlamaForCausalLM", TEXT, {}),
    "qwen2-tied": ("Qwen2ForCausalLM", {**TEXT, "tie_word_embeddings": True}, {}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0},
        {},
    ),
    "gpt-neox": ("GPTNeoXForCausalLM", TEXT, {}),
    "bert": ("BertForMaskedLM", TEXT, {}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2},
        {"input_ids": TOKENS, "decoder_input_ids": TOKENS},
    ),
    "vit": ("ViTForImageClassification", {**VISION, "num_labels": 3}, {"pixel_values": PIXELS}),
    "mixtral": ("MixtralForCausalLM", {**TEXT, "num_local_experts": 12}, {}),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        {**TEXT, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
        {},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": {**TEXT, "model_type": "llama"},
            "vision_config": {**VISION, "model_type": "clip_vision_model"},
            "image_token_index": 39,
        },
        WITH_IMAGE,
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": {**TEXT, "head_dim": 8},
            "vision_config": VISION,
            "mm_tokens_per_image": 4,
            "image_token_index": 39,
        },
        WITH_IMAGE,
    ),
}


def build(family, seed=0, class_name=None, **settings):
    import transformers

    usual_class, usual_settings, _ = FAMILIES[family]
    model_class = getattr(transformers, class_name or usual_class)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**{**usual_settings, **settings}))
    for parameter in model.parameters():  # norms and biases start alike, and would hide a mix-up
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


@torch.no_grad()
def logits(model, family="llama"):
    return model.eval()(**(FAMILIES[family][2] or {"input_ids": TOKENS})).logits


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_tensors(ours, theirs):
    torch.testing.assert_close(tensors_in(ours), tensors_in(theirs), rtol=0, atol=0)
