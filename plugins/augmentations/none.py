import tensorflow as tf

from framework import Augmentation, register


@register("augmentation")
def none() -> Augmentation:
    """The images as evaluation sees them."""
    return Augmentation(lambda images, _: tf.cast(images, tf.float32))
