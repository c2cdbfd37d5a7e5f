"""Examples for jobs on imported models, and what transformers makes of them."""

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from PIL import Image
from support.jobs import predictions, watch_job

TEXTS = [
    "The film was very good!",
    'A "bad" plot, and it\nis not good.',
    "Très bien; 好 🙂",
    "=it is",
    "",
]


def tokens(folder, *columns, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer(*columns, padding=True, return_tensors="pt", **options)


def pixels(folder, paths):
    old = "feature_extractor" in (folder / "preprocessor_config.json").read_text()
    kind = transformers.ConvNextImageProcessorPil if old else transformers.ViTImageProcessorPil
    images = [transformers.image_utils.load_image(str(path)) for path in paths]
    return kind.from_pretrained(folder)(images, return_tensors="pt")


def first_output(model, inputs):
    with torch.no_grad():
        return model(**inputs)[0]


def entities_of(source, texts):
    """Each text's entities by transformers' pipeline, as `predictions.csv` lists them."""
    find = transformers.pipeline("token-classification", str(source), aggregation_strategy="simple")
    return [
        [
            {"label": x["entity_group"], "text": text[x["start"] : x["end"]]}
            | {"start": x["start"], "end": x["end"]}
            for x in find(text)
        ]
        for text in texts
    ]


def answers_of(source, questions, contexts):
    """The characters of each answer: the span that transformers' pipelines choose, extended to
    whole words as its release 4 did for question answering."""
    from transformers.pipelines.document_question_answering import select_starts_ends

    model = transformers.AutoModelForQuestionAnswering.from_pretrained(source)
    found = []
    for pair in zip(questions, contexts, strict=True):
        inputs = tokens(source, *([text] for text in pair))
        with torch.no_grad():
            logits = [x.numpy() for x in model(**inputs)[:2]]
        excluded = np.array([[part != 1 for part in inputs.sequence_ids()]], int)
        (first,), (last,), *_ = select_starts_ends(*logits, excluded, None)
        start, end = (
            inputs.word_to_chars(inputs.token_to_word(at), sequence_index=1) for at in (first, last)
        )
        found.append((start.start, end.end))
    return found


def draw(folder, names, seed=0):
    """Noisy images of differing sizes and tints."""
    random = np.random.default_rng(seed)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        size = *random.integers(14, 40, 2), 3
        Image.fromarray((random.random(size) * random.integers(0, 256, 3)).astype("u1")).save(
            folder / name
        )
    return [folder / name for name in names]


def onnx_file(path, body, signature="(float[N,3] x) => (float[N,2] y)", **weights):
    """Write a graph, and return what runs it in onnxruntime."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g {signature} {{ {body} }}'
    )
    for name, x in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(x), name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    session = onnxruntime.InferenceSession(path)
    names = [x.name for x in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def watch_predicting(folder, setup, model, examples, data=(), **sections):
    """Party 0 has the examples and gets the predictions, and party 1 has the model."""
    job = {
        "task": "predict",
        "data": {"owners": [0], **dict(data)},
        "model": {"kind": "imported", "owner": 1},
        "reveal": {"predictions": [0]},
    }
    return watch_job(folder, setup, [{"predict": examples}, {"model": model}], **job | sections)


def predicted(folder, model, examples, data=(), setup="emulated", **sections):
    return predictions(
        watch_predicting(folder, setup, model, examples, data, **sections).results[0]
    )


def numbers(columns, prefix):
    return np.array([cells for name, cells in columns.items() if name.startswith(prefix)], float).T
