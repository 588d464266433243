"""Fine-tunes timm's ResNet-18 at 128 pixels with no defence, as a user's own model for `harden`.

    python benchmarks/fine_tune_resnet.py IMAGES MODEL

It trains on IMAGES/train in PyTorch, and saves the folder MODEL as timm does.
"""

import argparse

import timm
import torch
from timm.models._hub import save_for_hf
from torchvision import datasets, transforms

SIZE, EPOCHS, BATCH_SIZE, RATE = 128, 15, 32, 1e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("model")
    options = parser.parse_args()
    folder = datasets.ImageFolder(f"{options.images}/train")
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(folder.classes))
    folder.transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(SIZE, scale=(0.3, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]),
        ]
    )
    batches = torch.utils.data.DataLoader(folder, BATCH_SIZE, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, EPOCHS * len(batches))
    for _ in range(EPOCHS):
        for images, labels in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    shape = 3, SIZE, SIZE
    model.pretrained_cfg |= {"input_size": shape, "test_input_size": shape, "pool_size": (4, 4)}
    labels = {"label_names": folder.classes}
    save_for_hf(model.eval(), options.model, model_config=labels, safe_serialization=True)


if __name__ == "__main__":
    main()
