"""One of two workers. The second exits straight after sending a message that is long enough to be still on its way."""

import time

from absl import flags

import framework
from framework.cli.commands import run_command

LENGTH = 8_000_000


def main(arguments, overrides):
    framework.load_tensorflow()
    import tensorflow as tf

    from framework.hardware.cluster import join_cluster

    cluster, keys = join_cluster(1, 60), {"group_size": 2, "group_key": 1000, "instance_key": 1000}
    with tf.device(cluster.host):
        if cluster.is_chief:
            print(tf.raw_ops.CollectiveBcastRecvV2(T=tf.int32, shape=[LENGTH], **keys).numpy().sum())
        else:
            tf.raw_ops.CollectiveBcastSendV2(input=tf.ones([LENGTH], tf.int32), **keys)
            print(time.time())


if __name__ == "__main__":
    run_command(main, flags.FlagValues())
