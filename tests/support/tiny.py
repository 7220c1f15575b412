"""Tiny random models, and tokenizers that need no download."""

import json
import shutil
import string

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

POLITE = [
    {"prompt": f"Item {n}:", "chosen": " hot." + "!" * (n % 3), "rejected": " stop!"} for n in range(30)
]
HELD_OUT = [row | {"prompt": row["prompt"].replace("Item", "Thing")} for row in POLITE]
PAIRS = [
    {"prompt": "The kettle is", "chosen": " hot.", "rejected": " a very old and rather cold thing."},
    {
        "prompt": "Name a colour that you like, and say why:",
        "chosen": " Blue is calm.",
        "rejected": " Blue no.",
    },
    {"prompt": "Hi", "chosen": " Hello there, how can I help you on this fine day of ours?", "rejected": ""},
    {"prompt": "One two three four five six seven " * 3 + "and", "chosen": " then more", "rejected": " stop"},
    {"prompt": "Is it far?", "chosen": " Not very far.", "rejected": " Go away now."},
]

LABELLED = [
    {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
    for row, side in zip(PAIRS, ["chosen", "rejected", "chosen", "chosen", "rejected"], strict=True)
]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_GEMMA = _LLAMA | {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_BERT = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
DECODERS = {
    "gpt2": {"n_embd": 32, "n_head": 4},
    "llama": _LLAMA,
    "qwen2": _LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": _LLAMA | {"head_dim": 16},
    "mistral": _LLAMA | {"sliding_window": 5},
    "gemma2": _GEMMA
    | {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 6},
    "gemma3_text": _GEMMA,
    "phi3": _LLAMA | {"sliding_window": 7},
}
ENCODERS = {
    "bert": _BERT,
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_heads": 4},
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "deberta-v2": _BERT
    | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "pooler_hidden_size": 32},
}
_T5 = {"d_model": 32, "d_ff": 48, "d_kv": 4, "num_heads": 4, "num_layers": 3, "num_decoder_layers": 2}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
_BART = {"d_model": 32, "init_std": 0.15, "max_position_embeddings": 160, "attention_dropout": 0.1} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
ENCODER_DECODERS = {
    "t5": _T5,
    "flan-t5": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "mt5": _T5,
    "bart": _BART,
    "m2m_100": _BART,
}
LANGUAGES = ["eng_Latn", "deu_Latn", "fra_Latn"]
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXTURES = {
    "qwen3_moe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": _LLAMA | _EXPERTS | {"sliding_window": 5},
    "gpt_oss": _GEMMA | _EXPERTS,
}
HYBRIDS = {
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _LLAMA
    | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
    | {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
OTHERS = {
    **MIXTURES,
    **HYBRIDS,
    "smollm3": _LLAMA | {"no_rope_layers": [1, 0]},
    "olmo2": _LLAMA,
    "olmo3": _GEMMA,
    "granite": _LLAMA | {"logits_scaling": 4.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "gemma4_text": _GEMMA
    | {"num_hidden_layers": 4, "layer_types": 2 * _GEMMA["layer_types"], "num_kv_shared_layers": 2}
    | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 400}
    | {"final_logit_softcapping": 2.0},
    "ministral3": _LLAMA | {"head_dim": 8},
    "cohere2": _GEMMA,
    "llama4_text": _GEMMA
    | _EXPERTS
    | {"layer_types": None, "attention_chunk_size": 100, "intermediate_size_mlp": 48},
    "qwen2_moe": MIXTURES["qwen3_moe"] | {"shared_expert_intermediate_size": 16},
    "modernbert": _BERT
    | {"local_attention": 8, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"},
    "pegasus": _BART,
    "opt": {"hidden_size": 32, "ffn_dim": 48, "num_attention_heads": 4, "word_embed_proj_dim": 32},
    "gpt_neox": _BERT,
    "bloom": {"hidden_size": 32, "n_head": 4},
}
"""Tests that go through every architecture leave these out, for time."""
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma3": ("gemma3_text", _TOWER | {"image_size": 8, "patch_size": 4}),
    "gemma4": (
        "gemma4_text",
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
    "mistral3": ("ministral3", _TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": (
        "qwen3_5_text",
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    ),
}
"""The language model and the vision tower."""


def byte_tokenizer(*, start=False, pad=True, template=None, extra=()):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    specials = ["<s>", "</s>", *(["<pad>"] if pad else []), *extra]
    trainer = trainers.BpeTrainer(
        vocab_size=360,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text for row in PAIRS for text in row.values()] + [" hot"] * 9, trainer)
    if start:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>" if pad else None
    )
    tokenizer.chat_template = template
    return tokenizer


def chat_tokenizer(template=CHATML, **options):
    return byte_tokenizer(template=template, extra=("<|im_start|>", "<|im_end|>"), **options)


def letter_tokenizer():
    """Like BERT's: lower-cases, frames the text, and cannot spell other scripts."""
    letters = string.ascii_lowercase + string.digits + string.punctuation
    vocabulary = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *letters, *(f"##{letter}" for letter in letters)]
    backend = Tokenizer(
        models.WordPiece({token: index for index, token in enumerate(vocabulary)}, unk_token="[UNK]")
    )
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, cls_token="[CLS]", pad_token="[PAD]", sep_token="[SEP]", unk_token="[UNK]"
    )


_WORDS = [*(text for row in PAIRS for text in row.values()), *["A B yes no RESPONSE A: RESPONSE B:"] * 9]


def _pieces():
    """A vocabulary like SentencePiece's, and its merges."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=200,
        special_tokens=["<s>", "<pad>", "</s>", "<unk>"],
        initial_alphabet=list(string.ascii_letters + string.digits + string.punctuation + "\n"),
        show_progress=False,
    )
    backend.train_from_iterator(_WORDS, trainer)
    return backend


def piece_tokenizer(*, start=False):
    """Like T5's, or with `start` like BART's."""
    backend = _pieces()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if start else "$A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="<pad>", unk_token="<unk>"
    )


def nllb_tokenizer(**options):
    model = json.loads(_pieces().to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    return transformers.NllbTokenizer(model["vocab"], merges, extra_special_tokens=LANGUAGES, **options)


def _save_encoder_decoder(folder, family, tokenizer, settings):
    if family == "m2m_100":
        tokenizer = tokenizer or nllb_tokenizer(src_lang="eng_Latn", tgt_lang="deu_Latn")
    tokenizer = tokenizer or piece_tokenizer(start=family == "bart")
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    ids["decoder_start_token_id"] = ids["pad_token_id" if "t5" in family else "eos_token_id"]
    config = transformers.AutoConfig.for_model(
        family.removeprefix("flan-"),
        **(ENCODER_DECODERS | OTHERS)[family] | ids | {"vocab_size": len(tokenizer)} | settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if family in ("flan-t5", "mt5"):  # as in the real ones, the head has weights of its own
        model.lm_head.weight = torch.nn.Parameter(0.15 * torch.randn_like(model.lm_head.weight))
    if family == "bart":
        model.final_logits_bias.normal_()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_model(folder, family, tokenizer=None, *, outputs=None, dtype=torch.float32, **settings):
    """A language model, or a classifier with that many `outputs`. Its weights are large enough to matter."""
    if family in (*ENCODER_DECODERS, "pegasus"):
        return _save_encoder_decoder(folder, family, tokenizer, settings)
    encoder = family in (*ENCODERS, "modernbert")
    tokenizer = tokenizer or (letter_tokenizer() if encoder else byte_tokenizer(start=family != "gpt2"))
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "max_position_embeddings": 160}
    text, vision = MULTIMODAL.get(family, (family, None))
    settings = sizes | (DECODERS | ENCODERS | OTHERS)[text] | ids | {"initializer_range": 0.15} | settings
    if vision:
        settings = {"text_config": settings | {"model_type": text}, "vision_config": dict(vision)}
    config = transformers.AutoConfig.for_model(family, **settings)
    loader = getattr(transformers, f"AutoModelFor{'MaskedLM' if encoder else kind_of(family)}")
    if outputs:
        config.num_labels, loader = outputs, transformers.AutoModelForSequenceClassification
    torch.manual_seed(0)
    loader.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_in_fp8(source, folder):
    """As Qwen's FP8 releases are: linear weights in 8 bits, with a scale for each block."""
    weights = load_file(shutil.copytree(source, folder) / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 0.25)
        weights[name] = (4 * weights[name]).to(torch.float8_e4m3fn)
    save_file(weights, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def kind_of(family):
    if family in MULTIMODAL:
        return "ImageTextToText"
    return "Seq2SeqLM" if family in (*ENCODER_DECODERS, "pegasus") else "CausalLM"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def turns(*contents):
    """Alternating user and assistant messages."""
    return [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)
    ]
