from framework import Dataset, Location, register

from ._cifar_files import Cifar, load_cifar

CIFAR10 = Cifar(
    classes=10,
    train_files=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test_file="test_batch",
    folders=("cifar-10-batches-bin", "cifar-10-batches-py"),
    mean=(125.3, 123.0, 113.9),
    deviation=(63.0, 62.1, 66.7),
    sha256="6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
)
CIFAR100 = Cifar(
    classes=100,
    train_files=("train",),
    test_file="test",
    folders=("cifar-100-binary", "cifar-100-python"),
    mean=(129.3, 124.1, 112.4),
    deviation=(68.2, 65.4, 70.4),
    sha256="85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
)


@register("dataset")
def cifar10(*, data_dir: Location | None = None) -> Dataset:
    """CIFAR-10: python or binary, unpacked or .tar.gz, or TFDS. Without data_dir it is looked for, then downloaded."""
    return load_cifar(CIFAR10, data_dir)


@register("dataset")
def cifar100(*, data_dir: Location | None = None) -> Dataset:
    """CIFAR-100 with its fine labels, found in the same ways as cifar10."""
    return load_cifar(CIFAR100, data_dir)
