"""Finding damage to the sound alone. It is copied as it is, so nothing else would decode it."""

from collections import Counter

import av

from himamba_cli.video.containers import packet_time

PATIENCE = 200  # packets that may fail before the first that decodes; with more, the decoder does not know this kind


class SoundCheck:
    """A recording may begin and end inside a packet, so only a failure between two good packets is damage."""

    def __init__(self, container: av.container.InputContainer):
        self.damaged: dict[int, float] = {}  # the first such time in each stream, in seconds
        self._decoders = {
            stream.index: stream.codec_context for stream in container.streams.audio if stream.codec_context
        }
        self._begun: set[int] = set()
        self._failed_at: dict[int, float] = {}
        self._false_starts: Counter[int] = Counter()
        for decoder in self._decoders.values():
            decoder.options = {"err_detect": "crccheck+explode"}

    def hear(self, packet: av.Packet) -> None:
        index = packet.stream_index
        if index not in self._decoders or not packet.size:
            return
        try:
            frames = self._decoders[index].decode(packet)
        except av.FFmpegError:
            if index in self._begun:
                self._failed_at.setdefault(index, float(packet_time(packet)))
            else:
                self._false_starts[index] += 1
            if self._false_starts[index] > PATIENCE:
                del self._decoders[index]
            return
        if index in self._failed_at:
            self.damaged[index] = self._failed_at[index]
            del self._decoders[index]
        elif frames:
            self._begun.add(index)
