"""A helper that pushes a whole input through a stream."""

from aedfast._utils.streams import flag_last_block


def push_blocks(stream, blocks):
    return (stream.push(block, last) for block, last in flag_last_block(blocks))
