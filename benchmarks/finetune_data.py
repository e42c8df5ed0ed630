"""Writes the data on which `truefit finetune` is measured.

python benchmarks/finetune_data.py pictures FOLDER TRAIN VALIDATION   Fashion-MNIST, a folder for each class
python benchmarks/finetune_data.py sayings FILE.csv                   short sayings from Debian's `fortunes`, by topic
"""

import csv
import sys
from pathlib import Path

CLOTHES = ("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
FORTUNES, TOPICS = Path("/usr/share/games/fortunes"), ("food", "linux", "love", "startrek")


def pictures(folder: str, train: str, validation: str) -> None:
    """The first pictures of the training set, and the first of the test set."""
    from PIL import Image

    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from fashion_mnist import FashionMNIST

    for part, data in (("train", FashionMNIST("train", int(train))), ("val", FashionMNIST("t10k", int(validation)))):
        for number, (pixels, label) in enumerate(zip(data.images, data.labels, strict=True)):
            home = Path(folder, part, CLOTHES[label])
            home.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[0, 0].numpy()).save(home / f"{number}.png")


def sayings(file: str) -> None:
    """In the form of a European Excel's "CSV UTF-8": a byte-order mark, semicolons and CRLF. It has a title too."""
    with Path(file).open("w", encoding="utf-8-sig", newline="") as opened:
        table = csv.writer(opened, delimiter=";")
        table.writerows([("Sayings by topic", ""), ("", ""), ("Text", "Label")])
        for topic in TOPICS:
            # Who said it would give the topic away.
            texts = (entry.partition("\t-- ")[0].strip() for entry in (FORTUNES / topic).read_text().split("\n%\n"))
            table.writerows([(text, topic) for text in texts if 0 < len(text) <= 120][:100])


if __name__ == "__main__":
    {"pictures": pictures, "sayings": sayings}[sys.argv[1]](*sys.argv[2:])
