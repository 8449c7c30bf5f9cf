"""The floors: an echo that does the least MQTT allows, and a task with no network at all."""

import socket
from time import sleep_ms, ticks_diff, ticks_ms


def _packet(kind, body):
    return bytes((kind, len(body))) + body


def _text(text):
    return bytes((0, len(text))) + text.encode()


class Client:
    def __init__(self, job):
        self._job = job
        self._task = None

    def echo(self, topic, reply_topic, qos):
        self._echo = (topic, reply_topic, qos)

    def report(self, _data):
        pass

    def every(self, period_ms, function):
        self._task = (period_ms, function)

    def online(self):
        return True

    def run(self):
        if self._task:
            self._run_task(*self._task)
        self._run_echo(*self._echo)

    def _run_task(self, period_ms, function):
        due = ticks_ms()
        while True:
            function()
            due += (ticks_diff(ticks_ms(), due) // period_ms + 1) * period_ms
            sleep_ms(max(0, ticks_diff(due, ticks_ms())))

    def _run_echo(self, topic, reply_topic, qos):
        """Trusts that packets come whole and are shorter than 128 bytes."""
        job, sock = self._job, socket.socket()
        sock.connect(socket.getaddrinfo(job["host"], job["port"])[0][-1])
        sock.setsockopt(6, 1, 1)
        sock.write(_packet(0x10, _text("MQTT") + b"\x04\x02\0\0" + _text(job["id"])))
        sock.write(_packet(0x82, b"\0\x01" + _text(topic) + bytes((qos,))))
        reply, topic_end = _text(reply_topic), 4 + len(topic)
        while data := sock.recv(256):
            while data:
                end = data[1] + 2
                if data[0] >> 4 == 3:
                    puback = b"\x40\x02" + data[topic_end : topic_end + 2] if qos else b""
                    sock.write(puback + _packet(data[0], reply + data[topic_end:end]))
                data = data[end:]
