"""Trains the demo: a SetFit model that tells questions about documents from questions about policies.

The examples were written for this demo, and are model-labelled.
"""

import sys
import tempfile

from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

EXAMPLES = {
    "DOCUMENT": [
        "Where can I download last month's invoice?",
        "Please send me a copy of the signed contract.",
        "I need the PDF of the annual report.",
        "How do I upload a scanned receipt?",
        "Find the slides from Tuesday's meeting.",
        "The attachment will not open on my laptop.",
        "Can you share the latest draft of the proposal?",
        "Print the spreadsheet with the third quarter's figures.",
        "Which folder holds the onboarding checklist?",
        "How do I create a new document from a template?",
        "Rename this file and move it to the archive.",
        "Is there an earlier version of the manual?",
    ],
    "POLICY": [
        "How many days of leave am I allowed each year?",
        "What are the rules on working from home?",
        "Am I permitted to accept a gift from a supplier?",
        "Who has to approve a new security policy?",
        "Does the travel policy cover business class?",
        "How often must passwords be changed?",
        "What is the limit on meal expenses?",
        "Are contractors bound by the code of conduct?",
        "How do I set up a retention policy?",
        "Is it against the rules to use a personal phone for work?",
        "When does the refund policy apply?",
        "What happens if someone breaks the privacy guidelines?",
    ],
}


def train(folder: str) -> None:
    labels = list(EXAMPLES)
    rows = [{"text": text, "label": labels.index(label)} for label, texts in EXAMPLES.items() for text in texts]
    model = SetFitModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", labels=labels)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(output_dir=scratch, num_epochs=1, save_strategy="no", report_to="none")
        Trainer(model=model, args=arguments, train_dataset=Dataset.from_list(rows)).train()
    model.save_pretrained(folder)


if __name__ == "__main__":
    train(sys.argv[1])
