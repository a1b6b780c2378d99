"""The review page's HTTP interface, on loopback and behind a random token."""

import io
import json
import logging
import secrets
import socket
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import flask
from werkzeug.exceptions import HTTPException
from werkzeug.serving import BaseWSGIServer, make_server

from aedfast.exceptions import AedfastError, InputError
from aedfast.features.custom import FeatureFunction
from aedfast.labels.annotations import DURATION_TOLERANCE_SECONDS
from aedfast.report.cards import (
    Excerpt,
    Media,
    Player,
    center_interval,
    load_page_assets,
    render_template,
)
from aedfast.review.history import ClipKey
from aedfast.review.session import (
    BATCH_SIZE,
    MAX_EXCERPT_SECONDS,
    PRESENT_CELLS,
    AudioSource,
    Clip,
    Review,
    write_reviewed_model,
)
from aedfast.types import Event, Float32

CONTEXT_FACTOR = 3  # by which a card's duration grows on request
LOOPBACK = "127.0.0.1"
MAX_REQUEST_BYTES = 2**22
_POLICY = (
    "default-src 'none'; img-src 'self' data:; media-src 'self'; connect-src 'self'; "
    "style-src 'unsafe-inline'; script-src {script_source}; frame-ancestors 'none'"
)


def bind_loopback(port: int) -> socket.socket:
    """Return a socket that listens on the loopback interface. Port 0 takes any free port."""
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(f"port {port} cannot be used: {error.strerror}") from None


class ReviewApp:
    """Every request needs ``token``. The single-use ``ticket`` is exchanged for it.

    The browser is started with the ticket, since other users can read a process's arguments. There
    is no cookie, because it would also be sent to every other server on this host.
    """

    def __init__(
        self,
        review: Review,
        model_path: Path,
        features: FeatureFunction | None = None,
        n_threads: int | None = None,
    ) -> None:
        self._review, self._model_path, self._training_lock = review, model_path, threading.Lock()
        self._features, self._n_threads = features, n_threads
        self._training_progress = "Reading", 0, 0
        self.token, self.ticket = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        self._assets = load_page_assets("review/review.css", "review/review.js")
        self._app = app = flask.Flask(__name__, static_folder=None)
        app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
        app.before_request(self._authorize_request)
        app.after_request(self._add_security_headers)
        for error_type in (AedfastError, OSError, HTTPException):
            app.register_error_handler(error_type, _make_error_response)
        app.get("/")(self._get_page)
        app.get("/picture")(self._get_spectrogram)
        app.get("/audio")(self._get_audio)
        app.post("/batch")(self._post_batch)
        app.post("/earlier")(self._post_earlier)
        app.post("/viewer")(self._post_viewer)
        app.post("/state")(self._post_state)
        app.post("/cells")(self._post_cells)
        app.post("/verdict")(self._post_verdict)
        app.post("/model")(self._post_model)
        app.post("/progress")(lambda: {"progress": self._training_progress})

    def create_server(self, listener: socket.socket) -> BaseWSGIServer:
        """Return a server on a socket from ``bind_loopback``."""
        logging.getLogger("werkzeug").setLevel(logging.ERROR)  # the access log would show the token
        return make_server(LOOPBACK, 0, self._app, threaded=True, fd=listener.fileno())

    def _authorize_request(self) -> Any:
        request = flask.request
        page_origin = f"http://{request.headers.get('Host', '')}"
        if urlsplit(f"//{request.host}").hostname not in (LOOPBACK, "localhost"):
            flask.abort(403, "The Host header must be 127.0.0.1 or localhost.")
        if request.headers.get("Origin", page_origin) != page_origin:
            flask.abort(403, "Cross-origin requests are not allowed.")
        if _matches_secret(request.args.get("ticket", ""), self.ticket):
            self.ticket = secrets.token_urlsafe(24)
            return flask.redirect(f"/?token={self.token}")
        if not _matches_secret(request.args.get("token", ""), self.token):
            flask.abort(403, "Invalid token. Open the address that `aedfast review` last printed.")
        return None

    def _add_security_headers(self, response: flask.Response) -> flask.Response:
        response.headers["Content-Security-Policy"] = _POLICY.format(**self._assets)
        response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
        response.headers["Referrer-Policy"] = "same-origin"
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cache-Control"] = "no-store"
        return response

    def _render_template(self, name: str, **values: Any) -> str:
        values |= {"review": self._review, "classes": self._review.list_classes()}
        return render_template(f"review/{name}.html", **values).decode()

    def _get_page(self) -> str:
        return self._render_template("review", **self._assets)

    def _describe_class(self, label: str) -> dict[str, Any]:
        review = self._review
        values = review.summarize_class(label) | {"counts": review.count_verdicts(label)}
        progress = self._render_template("progress", **values)
        return {"label": label, "classes": review.list_classes(), "progress": progress}

    def _post_state(self) -> dict[str, Any]:
        (label,) = _parse_fields(flask.request.json, label=str)
        return self._describe_class(self._review.normalize_label(label))

    def _post_batch(self) -> dict[str, Any]:
        label, skipped = _parse_fields(flask.request.json, label=str, passed=list)
        label = self._review.select_class(label)
        batch = self._review.select_batch(label, [*map(self._parse_clip_key, skipped)])
        return self._describe_cards(label, batch.clips, batch.number) | {"notes": batch.warnings}

    def _post_earlier(self) -> dict[str, Any]:
        label, start = _parse_fields(flask.request.json, label=str, start=int)
        label, review = self._review.select_class(label), self._review
        judged = review.list_judged_clips(label)
        clips = [clip for clip in judged[start:] if review.locate_recording(clip.name)]
        page = {"start": start, "total": start + len(clips), "size": BATCH_SIZE}
        response = self._describe_cards(label, clips[:BATCH_SIZE], None, page=page)
        return response | {"notes": review.collect_warnings()}

    def _describe_cards(
        self, label: str, clips: list[Clip], batch: int | None, **values: Any
    ) -> dict[str, Any]:
        """Return the clips' cards, with the identities that the page sends back with a verdict."""
        review, player = self._review, self._get_player(label)
        identities = [
            {"file": name, "onset": onset, "offset": offset, "label": label, "batch": batch}
            for name, onset, offset, *_ in clips
        ]
        views = [self._make_view(clip, label, player) for clip in clips]
        values |= {"cards": [*zip(clips, views, identities, strict=True)], "example": None}
        for name, onset, offset in review.list_examples(label)[:1]:
            if review.locate_recording(name):
                example = Clip(name, onset, min(offset, onset + MAX_EXCERPT_SECONDS))
                values["example"] = Path(name).name, *self._make_view(example, label, player)
        return self._describe_class(label) | {
            "clips": identities,
            "cells": [review.read_cell(clip[:3], label) for clip in clips],
            "cards": self._render_template("batch", label=label, axis=player.axis, **values),
        }

    def _post_viewer(self) -> dict[str, Any]:
        """Return one clip's spectrogram and audio again, with or without context."""
        clip, has_context = _parse_fields(flask.request.json, clip=dict, context=bool)
        (label,) = _parse_fields(clip, label=str)
        player = self._get_player(label)
        view = self._make_view(Clip(*self._parse_clip_key(clip)), label, player, has_context)
        return {"viewer": self._render_template("batch", view=view, axis=player.axis)}

    def _get_player(self, label: str) -> Player:
        """Return a player that is zoomed to the class's band, unless the request says otherwise."""
        band = self._review.find_band(label) if flask.request.json.get("zoom", True) else None
        return self._review.player.zoom_to_band(*band) if band else self._review.player

    def _make_view(
        self, clip: Clip, label: str, player: Player, has_context: bool = False
    ) -> tuple[Excerpt, Media]:
        _, seconds = self._locate_recording(clip.name)
        onset, offset = clip.onset, min(clip.offset, seconds)
        length = max(offset - onset, self._review.card_seconds)
        length = min(length * (CONTEXT_FACTOR if has_context else 1), MAX_EXCERPT_SECONDS)
        start, stop = center_interval((onset + offset) / 2, length, seconds)
        fields = {"file": clip.name, "onset": start, "offset": stop}
        fields |= {"fmin": player.fmin, "fmax": player.fmax}
        query = urlencode({"token": self.token, "clip": json.dumps(fields)})
        excerpt = Excerpt(start, stop, Event(onset, offset, label, clip.score or 0.0))
        return excerpt, Media(f"audio?{query}", f"picture?{query}")

    def _post_cells(self) -> dict[str, Any]:
        clip, labels = _parse_fields(flask.request.json, clip=dict, labels=list)
        key = self._parse_clip_key(clip)
        return {"cells": [self._review.read_cell(key, str(label)) for label in labels]}

    def _post_verdict(self) -> dict[str, Any]:
        clip, marks = _parse_fields(flask.request.json, clip=dict, marks=list)
        label, batch = _parse_fields(clip, label=str, batch=int | None)
        cells = {}
        for mark in marks:
            name, present = _parse_fields(mark, label=str, present=str | None)
            if present not in (None, *PRESENT_CELLS.values()):
                flask.abort(400, f"present must be 1, 0, ? or null, got {present!r}")
            cells[name] = mark if present else None
        label = self._review.normalize_label(label)
        self._review.record_verdict(label, self._parse_clip_key(clip), cells, batch)
        return self._describe_class(label)

    def _post_model(self) -> dict[str, Any]:
        def report_progress(stage: str, done_count: int, total: int) -> None:
            self._training_progress = stage, done_count, total

        with self._training_lock:
            try:
                lines = write_reviewed_model(
                    self._review,
                    self._model_path,
                    features=self._features,
                    n_threads=self._n_threads,
                    progress=report_progress,
                )
            finally:
                report_progress("Reading", 0, 0)
        return {"lines": lines}

    def _locate_recording(self, name: str) -> tuple[AudioSource, float]:
        located = self._review.locate_recording(name)
        return located or flask.abort(404, f"{name!r} is not a recording of this review.")

    def _parse_clip_key(self, value: Any) -> ClipKey:
        """Return the recording's name and the interval that ``value`` gives, or abort."""
        name, onset, offset = _parse_fields(value, file=str, onset=int | float, offset=int | float)
        _, seconds = self._locate_recording(name)
        if not 0 <= onset <= offset <= seconds + DURATION_TOLERANCE_SECONDS:
            flask.abort(400, f"onset={onset} and offset={offset} are not within {name!r}.")
        return name, round(float(onset), 3), round(float(offset), 3)

    def _read_requested_samples(self) -> Float32:
        name, onset, offset = self._parse_clip_key(flask.request.args.get("clip", type=json.loads))
        if offset - onset > MAX_EXCERPT_SECONDS + DURATION_TOLERANCE_SECONDS:
            flask.abort(400, f"offset - onset must be at most {MAX_EXCERPT_SECONDS:g} s.")
        if index := self._review.index:
            entry = index.archive.find_by_name(name)
            if entry and index.archive.has_changed(entry):
                flask.abort(409, f"{entry.name} has changed; run `aedfast index` again.")
        audio, _ = self._locate_recording(name)
        return self._review.player.read_intervals(audio, [(onset, offset)])[0]

    def _get_spectrogram(self) -> flask.Response:
        samples, player = self._read_requested_samples(), self._review.player
        fields = flask.request.args.get("clip", type=json.loads)
        fmin, fmax = _parse_fields(fields, fmin=int | float | None, fmax=int | float)
        if not 0 <= (fmin or 0) < fmax <= player.fmax:
            flask.abort(400, f"fmin={fmin} and fmax={fmax} must be within 0 to {player.fmax} Hz.")
        image = replace(player, fmin=fmin, fmax=fmax).encode_webp(samples)
        return flask.Response(image, mimetype="image/webp")

    def _get_audio(self) -> flask.Response:
        audio = self._review.player.encode_mp3(self._read_requested_samples())
        return flask.send_file(io.BytesIO(audio), "audio/mpeg")


def _matches_secret(value: str, secret: str) -> bool:
    return secrets.compare_digest(value.encode(errors="replace"), secret.encode())


def _parse_fields(value: Any, **types: Any) -> list[Any]:
    for name, expected_type in types.items():
        if not (isinstance(value, dict) and isinstance(value.get(name, ...), expected_type)):
            flask.abort(400, f"The request lacks a valid {name!r}.")
    return [value[name] for name in types]


def _make_error_response(error: Exception) -> flask.Response:
    """Respond in plain text, since the message may quote a label or a file name."""
    text, status = str(error), 422
    if isinstance(error, HTTPException):
        text, status = error.description or error.name, error.code or 500
    elif isinstance(error, OSError) and not isinstance(error, AedfastError):
        text, status = f"{error.filename}: {error.strerror}", 507
    return flask.Response(text.encode(errors="replace"), status, mimetype="text/plain")
