"""`bn.report`: one document with the credible interval and its diagnostics.

The steps are: compute the posterior, run each of `sections.SECTIONS`, assemble a
`blocks.Document`, and render it with `html_page` or `notebook`.

The *answer* is the main result in one sentence, and a *verdict* is the one-line conclusion of a
section. Both appear at the top of the document.
"""

import importlib
import os
import warnings
from collections.abc import Iterable
from typing import Any

import bayesnuis as bn
from bayesnuis import progress, validation
from bayesnuis.errors import (
    ConvergenceError,
    ImproperPosterior,
)
from bayesnuis.execution.files import PathLike, atomic_write
from bayesnuis.methods.base import adapt_method
from bayesnuis.methods.registry import build_method
from bayesnuis.models.model import Model, require_model
from bayesnuis.reporting import saving
from bayesnuis.reporting.document import summary_sections
from bayesnuis.reporting.document.blocks import Document, Section, TextBlock
from bayesnuis.reporting.document.context import ReportContext
from bayesnuis.reporting.document.export import prepare_directory, write_files
from bayesnuis.reporting.document.notebook_setup import build_notebook_setup
from bayesnuis.reporting.document.paragraph import describe_kind
from bayesnuis.reporting.document.sections import SECTIONS
from bayesnuis.reporting.report_result import Report
from bayesnuis.results import format_percent
from bayesnuis.status import Failure, Status, run_with_status

# Each module has `render_document`. Only the one that is needed is imported.
_RENDERER_MODULES = {".html": "html_page", ".htm": "html_page", ".ipynb": "notebook"}
# The sections whose verdicts are repeated below the answer.
_SUMMARIZED_SECTIONS = ("sensitivity", "comparison", "coverage")
_SECTION_ALIASES = {"compare": "comparison", "profile": "likelihood", "posteriors": "posterior"}


def report(
    model: Model,
    path: PathLike,
    *,
    level: float,
    kind: str = "central",
    prior: Any = None,
    methods: Any = None,
    sections: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
    full: bool = False,
    toys: int | None = None,
    title: str | None = None,
    export: PathLike | None = None,
    setup: str | None = None,
    seed: int | None = None,
) -> Report:
    """Write the credible interval and its diagnostics as an HTML page or a notebook.

    A section that fails states the cause, and does not stop the others.

    Parameters
    ----------
    model : Model
        The model and its data.
    path : str or os.PathLike
        The output file, ending in ``.html`` or ``.ipynb``.
    level : float
        The credibility and confidence level, such as 0.95.
    kind : {"central", "hpd", "upper", "lower"}, default "central"
        The kind of interval.
    prior : optional
        The prior on the POI, as for `bn.posterior`.
    methods : str, Method or list of those, optional
        The methods to compare, and whose coverage to compute, beside the Bayesian interval. By
        default the comparison has all that apply, and the coverage study has MINOS.
    sections : str or iterable of str, optional
        The names of the sections to include. By default, all.
    skip : str or iterable of str, optional
        The names of the sections to omit.
    full : bool, default False
        On a large model, also compute the Bayesian coverage and expected limit.
    toys : int, optional
        The number of toys at each true value of the coverage study. By default it depends on the
        size of the model.
    title : str, optional
        By default, the kind of interval, the POI and the model's title.
    export : str or os.PathLike, optional
        A directory for every table (LaTeX, Markdown, CSV), figure (PDF) and result (JSON).
    setup : str, optional
        For a notebook: source code that defines ``model``, and ``prior`` and ``methods`` if they
        are user-defined objects. Built-in models and files need none.
    seed : int, optional
        The seed of every calculation. By default a new one, which the report records.

    Returns
    -------
    Report
        The answer, the status of each section, and all results.

    Raises
    ------
    ModelError
        If an argument is invalid, or an output cannot be written.
    """
    # Validate every argument and output path before any calculation.
    require_model(model).require_free_poi()
    level = validation.validate_level(level)
    kind = validation.validate_kind(kind)
    seed = validation.resolve_seed(seed)
    toys = None if toys is None else validation.validate_integer(toys, "toys")
    user_methods = () if methods is None else _resolve_methods(methods, kind)
    selected_names = _resolve_section_names(sections or SECTIONS)
    skipped_names = _resolve_section_names(skip)
    section_names = [name for name in selected_names if name not in skipped_names]
    suffix = saving.validate_output_path(path, tuple(_RENDERER_MODULES))
    export_directory = None if export is None else prepare_directory(export, section_names)

    context = ReportContext(model, prior, level, kind, seed, toys, full, user_methods)
    step_count = len(section_names) + 2  # with the answer and the output
    with warnings.catch_warnings(), progress.track_task("Report", step_count) as advance:
        warnings.simplefilter("ignore")
        answer = _compute_answer(context)
        advance(1)
        built_sections = []
        for name in section_names:
            built_sections.append(_build_section(context, name))
            advance(1)
        document = _assemble_document(context, title, answer, built_sections, setup)
        renderer = importlib.import_module(f"{__package__}.{_RENDERER_MODULES[suffix]}")
        atomic_write(path, renderer.render_document(document))
        if export_directory is not None:
            write_files(export_directory, context, built_sections)
    return Report(
        path=os.path.expanduser(path),
        answer=answer,
        rows=tuple(
            {"section": section.name, "status": section.status.value, "reason": section.reason}
            for section in built_sections
        ),
        results=context.results,
        notes=tuple(context.omissions),
        seed=seed,
        fingerprint=model.fingerprint,
    )


def _resolve_methods(method_specs: Any, kind: str) -> tuple[Any, ...]:
    """Replace names by methods, and reject anything that is not a method before any work."""
    methods = tuple(
        build_method(spec, kind=kind) if isinstance(spec, str) else spec
        for spec in validation.convert_to_list(method_specs)
    )
    for method in methods:
        adapt_method(method)
    return methods


def _resolve_section_names(raw_names: str | Iterable[str]) -> list[str]:
    """Return the keys of `SECTIONS` that ``raw_names`` select, in the order of the report."""
    selected_names = set()
    for raw_name in validation.validate_names(raw_names, "a choice of sections"):
        name = raw_name.lower().replace("_", "-")
        name = _SECTION_ALIASES.get(name, name)
        selected_names.add(validation.validate_choice(name, [*SECTIONS, "all"], "section"))
    return [name for name in SECTIONS if name in selected_names or "all" in selected_names]


def _compute_answer(context: ReportContext) -> str:
    """Compute the posterior and the interval, and state the result in one sentence.

    Invalid input raises. If the posterior is improper or does not converge, the sentence gives
    the cause, and the frequentist sections still run.
    """
    try:
        context.posterior = bn.posterior(context.model, context.prior, seed=context.seed)
        interval = context.posterior.interval(context.level, kind=context.kind)
    except (ImproperPosterior, ConvergenceError) as error:
        quantity = (
            f"{format_percent(context.level)} {describe_kind(context.kind)} on {context.model.poi}"
        )
        # Keep only the first sentence of the error message.
        first_sentence = str(error).splitlines()[0].split(". ")[0].rstrip(".:")
        return f"There is no Bayesian {quantity}: {first_sentence}."
    context.results["interval"] = interval
    return summary_sections.format_answer(interval, context.posterior.prior)


def _build_section(context: ReportContext, name: str) -> Section:
    """Run one section. Any error is recorded in it, so that the other sections are not lost."""
    spec = SECTIONS[name]
    section = Section(name, spec.heading)

    def append_blocks() -> None:
        with progress.track_task(spec.heading):
            for block in spec.generate_blocks(context):
                section.blocks.append(block)

    failure = run_with_status(append_blocks, Exception)
    if isinstance(failure, Failure):
        section.status, section.reason = failure.status, failure.reason
        message = f"{section.status.capitalize()}: {section.reason}"
        section.blocks.append(TextBlock(message, "failure"))
    return section


def _assemble_document(
    context: ReportContext,
    title: str | None,
    answer: str,
    sections: list[Section],
    user_setup_code: str | None,
) -> Document:
    """Add the title, the summary and the closing sections."""
    model = context.model
    built_names = {section.name for section in sections}
    skipped_names = [name for name in SECTIONS if name not in built_names]
    # A section that does not apply has only its error message, and is listed in the notes.
    visible_sections = [
        section
        for section in sections
        if section.status != Status.NOT_APPLICABLE or len(section.blocks) > 1
    ]
    verdicts = [
        f"{section.heading}: {block.text}"
        for section in visible_sections
        if section.name in _SUMMARIZED_SECTIONS
        for block in section.blocks
        if isinstance(block, TextBlock) and block.style == "verdict"
    ]
    failures = [
        f"{section.heading}: {section.status}; the section says why."
        for section in visible_sections
        if section.reason
    ]
    kind_name = describe_kind(context.kind).capitalize()
    setup_code, setup_explanation = build_notebook_setup(context, user_setup_code)
    return Document(
        title=title or f"{kind_name} on {model.poi}: {model.description.title}",
        answer=answer,
        summary=(*verdicts, *failures),
        sections=(
            *visible_sections,
            summary_sections.build_notes_section(context, sections, skipped_names),
            summary_sections.build_provenance_section(context),
        ),
        setup_code=setup_code,
        setup_explanation=setup_explanation,
        model_notes=model.notes,
    )
