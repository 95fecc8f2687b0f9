"""From a question about a window of audio to a Job for Whisper."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from greenroom.actors.tokenizer.jobs import Encoder, JobMaker, Unrunnable
from greenroom.messages.media import Span
from greenroom.messages.plan import Plan
from greenroom.messages.prompts import Canary, Settings, TokenIds
from greenroom.messages.requests import Encoded, Job, Request
from greenroom.messages.speech import FRAMES_PER_TIMESTAMP, Recording, Speech, SpeechTask
from greenroom.messages.steps import Rules, Timestamps
from greenroom.models.generation import GenerationDefaults
from greenroom.models.processors.processor import Prepared
from greenroom.models.processors.whisper import FRAME_SAMPLES, RATE_HZ, count_samples
from greenroom.models.speech import Cues, load_habits
from greenroom.models.vocabulary import Vocabulary

# Words are split here anyway, so cutting a text here changes only that a cue's spelling is not taken for the cue.
_WITHIN_A_CUE = re.compile(r"(?<=<\|)(?=\w)")


class SpeechJobMaker:
    def __init__(self, plan: Plan, encoder: Encoder, vocabulary: Vocabulary, defaults: GenerationDefaults) -> None:
        assert plan.model.senses
        self._jobs = JobMaker(plan, encoder, vocabulary, defaults)
        self._encoder = encoder
        self._vocab_size = plan.model.vocab_size
        self._habits = load_habits(Path(plan.folder))
        self._cues = Cues(vocabulary, self._habits, self._vocab_size)
        self._positions = plan.model.senses.piece_patches
        self._source_tokens = plan.model.source_tokens
        self._text_tokens = plan.context_tokens - self._source_tokens

    def encode(self, request: Request, media: Sequence[Prepared] = ()) -> Encoded:
        speech, cues = request.prompt, self._cues
        if isinstance(speech, Canary):
            return Encoded(request.id, replace(self._one_token(request, [cues.start], [cues.end]), reads_cache=False))
        if not isinstance(speech, Speech):
            raise Unrunnable("This model only transcribes speech.", "model")
        languages = self._languages(speech)
        if speech.question == "language":
            if len(languages) == 1:
                return Encoded(request.id, None)
            job = self._one_token(request, [cues.start], languages)
        elif speech.question == "silence":
            job = self._one_token(request, [*self._context(speech), cues.start], [cues.no_speech])
        else:
            job = self._transcription(request, speech, speech.question, self._recording(media[0], languages[0]))
        span = Span(0, self._source_tokens, digest=speech.audio.digest, piece=speech.frame, patches=self._positions)
        return Encoded(request.id, replace(job, spans=(span,)))

    def _one_token(self, request: Request, ids: list[int], allowed_ids: Sequence[int]) -> Job:
        asked = request.settings or Settings()
        settings = Settings(
            max_tokens=1,
            temperature=0.0,
            top_logprobs=0,
            allowed_token_ids=tuple(allowed_ids),
            skip_special_tokens=False,
            cache_salt=asked.cache_salt,
            priority=asked.priority,
            adapter=asked.adapter,
        )
        return self._job(replace(request, settings=settings), ids)

    def _transcription(self, request: Request, speech: Speech, task: SpeechTask, recording: Recording) -> Job:
        cues, ids = self._cues, [*self._context(speech), self._cues.start]
        if cues.is_multilingual:
            ids += [cues.languages[recording.language], cues.tasks[task]]
        elif task == "translate":
            raise Unrunnable("This model knows only English, so it can't translate.", "model")
        timestamps = speech.timestamps or recording.frames > recording.window_frames
        job = self._job(request, ids if timestamps else [*ids, cues.no_timestamps])
        sampling = replace(job.sampling, choice=speech.frame)  # Or every window would have the same noise.
        return replace(job, sampling=sampling, rules=self._rules(timestamps), recording=recording)

    def _job(self, request: Request, ids: list[int]) -> Job:
        if len(ids) >= self._text_tokens:
            raise Unrunnable(
                f"This model's maximum context length of {self._text_tokens} tokens is too short.", "model"
            )
        # The placeholder is in every prompt anyway, so a repetition penalty sees no difference.
        prompt = TokenIds((*[self._cues.start] * self._source_tokens, *ids))
        job = self._jobs.encode(replace(request, prompt=prompt)).job
        assert job
        return job

    def _rules(self, timestamps: bool) -> Rules:
        cues, habits, stop = self._cues, self._habits, self._vocab_size
        banned = [*(habits.suppress_tokens or ()), *[cues.no_timestamps] * timestamps]
        latest = stop if habits.max_initial_timestamp_index is None else habits.max_initial_timestamp_index
        rule = Timestamps(cues.first_timestamp, stop, cues.end, min(cues.first_timestamp + latest, stop - 1))
        return Rules(
            bad_words=tuple((token,) for token in banned if 0 <= token < stop),
            bad_openings=tuple(token for token in habits.begin_suppress_tokens or () if 0 <= token < stop),
            timestamps=rule if timestamps else None,
        )

    def _languages(self, speech: Speech) -> list[int]:
        cues = self._cues
        asked = speech.languages or ([self._habits.language] if self._habits.language else cues.language_names.values())
        for language in asked:
            if language.lower() not in cues.languages:
                known = "a code such as `en`" if cues.is_multilingual else "`en`, its only language"
                raise Unrunnable(f"This model doesn't know the language `{language[:40]}`. Give {known}.", "language")
        return sorted({cues.languages[language.lower()] for language in asked})

    def _context(self, speech: Speech) -> list[int]:
        """Its end, if it would take more than half of the decoder's positions."""
        if not (text := speech.context.strip()):
            return []
        parts = _WITHIN_A_CUE.split(f" {text}")
        ids = [token for part in parts for token in self._encoder.encode(part, add_special_tokens=False)]
        return [self._cues.previous, *ids[-max(1, self._text_tokens // 2 - 1) :]]

    def _recording(self, audio: Prepared, language: int) -> Recording:
        samples = count_samples(audio.arrays)
        return Recording(
            duration_s=samples / RATE_HZ,
            frames=samples // FRAME_SAMPLES,
            frame_s=FRAME_SAMPLES / RATE_HZ,
            window_frames=self._positions * FRAMES_PER_TIMESTAMP,
            first_timestamp_id=self._cues.first_timestamp,
            language=self._cues.language_names[language],
        )
