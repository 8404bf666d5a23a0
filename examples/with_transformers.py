"""Fine-tune a pretrained encoder with Trainer, at the rate that gives the best accuracy.

The task is to tell whether a line from the docstrings of Python's library is about networks, numbers
or the operating system, so nothing but the model is downloaded.
"""

import argparse
import importlib
import inspect
import random

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

import stepsize as ss

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = [
    ("ftplib", "http.client", "imaplib", "smtplib", "socket", "socketserver"),
    ("cmath", "decimal", "fractions", "math", "random", "statistics"),
    ("os", "pathlib", "shutil", "subprocess", "tempfile"),
]


def summaries(module_name):
    """Return the first lines of the docstrings in a module and its classes."""
    members = [member for _, member in inspect.getmembers(importlib.import_module(module_name))]
    members += [method for member in members if inspect.isclass(member) for method in vars(member).values()]
    texts = (inspect.getdoc(member) for member in members if inspect.isroutine(member))
    return {text.splitlines()[0] for text in texts if text}


def main(steps, batch_size, held_out):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    topics = [set().union(*map(summaries, modules)) for modules in TOPICS]
    rows = [
        {**tokenizer(text, truncation=True, max_length=12), "label": label}
        for label, texts in enumerate(topics)
        for text in sorted(texts)
        if sum(text in other for other in topics) == 1
    ]
    random.Random(0).shuffle(rows)
    trainer = Trainer(
        model_init=lambda: AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(TOPICS)),
        args=TrainingArguments("fine-tuned", max_steps=steps, per_device_train_batch_size=batch_size),
        train_dataset=rows[held_out:],
        eval_dataset=rows[:held_out],
        processing_class=tokenizer,
        compute_metrics=lambda output: {"accuracy": (output.predictions.argmax(-1) == output.label_ids).mean()},
    )

    def train(trial: ss.Trial) -> dict:
        ss.transformers.attach(trainer, trial)
        trainer.train()
        return trainer.evaluate()

    result = ss.tune(train, steps=steps, metric="eval_accuracy", start=1e-4)
    print(result)
    ss.transformers.attach(trainer, result.schedule)
    trainer.train()
    print(f"Validation accuracy: {trainer.evaluate()['eval_accuracy']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--held-out", type=int, default=200)
    main(**vars(parser.parse_args()))
