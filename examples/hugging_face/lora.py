"""Fine-tune DistilGPT-2 with LoRA on a machine that may be taken away, and export the best step.

python examples/hugging_face/lora.py /tmp/lora --mirror s3://bucket/runs/lora --export best-adapter

Stop it with SIGTERM and run the same command on any other machine: it goes on from the mirror, bit for bit.
"""

import argparse
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

import torchkeep as tk
from torchkeep.transformers import attach

BASE, LENGTH = "distilbert/distilgpt2", 32

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("directory")
parser.add_argument("--mirror", help="a bucket or another disk that outlasts this machine")
parser.add_argument("--export", help="a new folder for the best adapter")
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(BASE)
tokenizer.pad_token = tokenizer.eos_token
adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.05)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), adapter)

# The text is Python's own language reference, which every installation has.
tokens = tokenizer(topics["specialnames"], verbose=False)["input_ids"]
passages = [{"input_ids": tokens[start : start + LENGTH]} for start in range(0, len(tokens) - LENGTH, LENGTH)]

arguments = TrainingArguments(
    args.directory,
    max_steps=args.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=1 / 3,
    save_steps=1 / 3,
    save_total_limit=2,
    metric_for_best_model="loss",
    dataloader_pin_memory=False,
)
trainer = Trainer(
    model,
    arguments,
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=passages[4:],
    eval_dataset=passages[:4],
    processing_class=tokenizer,
)
attach(trainer, mirror=args.mirror).train()

if args.export and trainer.is_world_process_zero():
    best = tk.find(args.directory, "best")
    tk.convert(best, args.export, to="hf")
    print(f"Step {best.step}, with a loss of {best.metrics['eval_loss']:.3f}, is in {args.export}")
