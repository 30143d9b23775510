"""The packed datasets that tools.make_tfrecords converts."""
