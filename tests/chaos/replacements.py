"""Replacements that `greenroom swap` must refuse."""

import os

from greenroom.actors.scheduler import Scheduler
from greenroom.actors.tokenizer import Tokenizer
from greenroom.messages.requests import Failed, Request
from greenroom.messages.wire import MESSAGE_VERSION


class FromTheFuture(Scheduler):
    message_version = MESSAGE_VERSION + 1


class FailsToBuild(Scheduler):
    @classmethod
    def build(cls, setup, plan, board):
        raise RuntimeError("no licence file")


class DiesAsItLoads(Scheduler):
    @classmethod
    def preload(cls, setup):
        os._exit(3)


class CrashesAtWork(Scheduler):
    def rank(self, sequence):
        return 1 / 0


class RefusesEverything(Tokenizer):
    def receive(self, message):
        if isinstance(message, Request):
            self.send("gateway", Failed(message.id, "invalid", "Not today."), message.gateway)
