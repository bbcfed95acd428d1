"""BLEU, METEOR, ROUGE-L and CIDEr, by pycocoevalcap's scorers."""

import logging
import shutil
from collections.abc import Sequence

from .ptb import tokenize

log = logging.getLogger(__name__)

NAMES = ["Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr"]
Captions = dict[int, list[str]]


def caption_metrics(
    captions: Sequence[str], references: Sequence[Sequence[str]], meteor: bool = True
) -> dict[str, float | None]:
    """Corpus scores: give all captions at once. One without references is left out."""
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    wanted = {n: [tokenize(text) for text in texts] for n, texts in enumerate(references) if texts}
    given = {n: [tokenize(captions[n])] for n in wanted}
    if not any(any(texts) for texts in wanted.values()):
        return dict.fromkeys(NAMES)
    if len(given) < len(captions):
        log.info("%d captions have no reference and are not scored", len(captions) - len(given))
    values = [
        *Bleu(4).compute_score(wanted, given, verbose=0)[0],
        _meteor(wanted, given) if meteor else None,
        float(Rouge().compute_score(wanted, given)[0]),
        float(Cider().compute_score(wanted, given)[0]),
    ]
    return dict(zip(NAMES, values, strict=True))


def _meteor(wanted: Captions, given: Captions) -> float | None:
    from pycocoevalcap.meteor.meteor import Meteor

    if shutil.which("java") is None:
        log.warning("METEOR is left out: it needs Java, and there is no `java` on the PATH.")
        return None
    scorer = Meteor()
    try:
        return scorer.compute_score(wanted, given)[0]
    except (OSError, ValueError):
        scorer.lock.release()  # or its destructor would wait forever
        scorer.meteor_p.kill()
        cause = scorer.meteor_p.communicate()[1].decode(errors="replace").strip()
        log.warning("METEOR is left out: Java failed. %s", cause[:500])
        return None
