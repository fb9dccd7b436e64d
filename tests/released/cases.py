"""The jobs of the fixtures. They leave out what has a default, as a user's job does."""

from dataclasses import dataclass, field


@dataclass
class Case:
    job: dict
    # The files under data/ to predict.
    inputs: list[str]
    # The flags of `launch`, or none for a single process.
    cluster: str = ""
    # Each run is sent this signal at this step. Without any, the job finishes.
    stops: list[tuple[str, int]] = field(default_factory=list)


def data(train, label, kind="class", **more):
    paths = [f"../data/{name}" for name in train.split()]
    if "eval" in more:
        more["eval"] = f"../data/{more['eval']}"
    label = label if isinstance(label, dict) else {"column": label}
    return {"train": paths, "label": label | {"type": kind}, **more}


def feature(name, kind, column=None, **more):
    return {"name": name, "type": kind, **({"column": column} if column else {}), **more}


def layer(name, kind, *inputs, **more):
    return {"name": name, "type": kind, **({"inputs": inputs} if inputs else {}), **more}


def counting(rows_in_step, **train):
    """As configs/count_rows.json: each visit to a row adds 1 to that row's own weight."""
    return {
        "data": data("count", "label", "number", holdout=0.2, max_bad_rows=1),
        "features": [feature("I1", "identity")],
        "model": {
            "preset": "linear",
            "bias": False,
            "heads": [{"type": "regression", "loss": "absolute_error"}],
        },
        "optimizer": {"type": "sgd", "learning_rate": rows_in_step},
        "train": {"epochs": 3, **train},
    }


CUSTOMER = [
    feature("age", "numeric"),
    feature("spend", "numeric", log=True, default=3),
    feature("band", "bucketized", "age", boundaries=[30, 45.5, 60]),
    feature("plan", "vocabulary"),
    feature("region", "vocabulary"),
    feature("user", "hashed"),
    feature("folded", "hashed", "user", size=7),
    feature("shop", "identity", size=9),
    feature("device", "identity"),
    feature("tags", "vocabulary", list=True, separator="|"),
    feature("band_plan", "crossed", of=["band", "plan"]),
    feature("user_device", "crossed", of=["user", "device"], size=31),
]
TEXT = {
    "data": data("customers.csv", "status", holdout=0.2),
    "features": CUSTOMER,
    "model": {"preset": "wide_and_deep", "hidden": [4], "activation": "tanh", "embedding_dim": 2},
    "optimizer": {
        "learning_rate": 0.02,
        "groups": [{"variables": "wide/*", "type": "ftrl", "learning_rate": 0.3}],
    },
    "train": {"epochs": 3, "batch_size": 16},
}

RULES = {
    "sgd": {"type": "sgd", "learning_rate": 0.2, "l2": 0.01},
    "momentum": {"type": "momentum", "learning_rate": 0.05},
    "nesterov": {"type": "nesterov", "learning_rate": 0.05},
    "adagrad": {
        "type": "adagrad",
        "schedule": {"type": "piecewise", "boundaries": [30], "factors": [2, 1]},
    },
    "rowwise": {"type": "rowwise_adagrad"},
    "rmsprop": {"type": "rmsprop", "learning_rate": 0.02},
    "centered": {"type": "rmsprop", "learning_rate": 0.02, "centered": True, "momentum": 0.5},
    "adam": {
        "type": "adam",
        "schedule": {"type": "exponential", "decay_steps": 10, "decay_rate": 0.8},
    },
    "adamw": {"type": "adamw", "learning_rate": 0.01},
    "ftrl": {"type": "ftrl", "learning_rate": 0.3, "l1": 0.001, "l2": 0.01},
}


def tower(name):
    """A table and a dense layer, which one rule updates."""
    return [
        layer(f"{name}_table", "embedding", "plan", dim=2, init={"normal": 0.5}),
        layer(f"{name}_both", "concat", f"{name}_table", "age"),
        layer(f"{name}_dense", "dense", units=1, activation="tanh"),
    ]


# Hashing shows the exact text that a typed value is read as.
AS_TEXT = ["flag", "float_id", "ratio", "count", "big", "price", "word", "day", "at", "key", "site"]
ISO = "%Y-%m-%d"

CASES = {
    "count-async": Case(
        counting(1, mode="async", batch_size=1) | {"checkpoint": {"every_secs": 0.1, "keep": 2}},
        ["count-all.csv"],
        "--ps 2 --workers 3",
        [("SIGKILL", 420)],
    ),
    "count-sync": Case(
        counting(4, batch_size=2) | {"seed": 5},
        ["count-all.csv"],
        "--ps 0 --workers 2",
        [("SIGTERM", 30), ("SIGTERM", 105)],
    ),
    "text": Case(
        TEXT, ["customers-new.csv", "customers-odd.csv"], "--ps 2 --workers 2 --evaluator"
    ),
    "warm-frozen": Case(
        TEXT
        | {
            "data": data("customers-later.csv", "status", eval="customers-new.csv"),
            "warm_start": {"from": "../text/model"},
            "freeze": {"variables": ["deep/embedding/user", "deep/output/*"]},
        },
        ["customers-new.csv"],
        stops=[("SIGTERM", 16)],
    ),
    "optimizers": Case(
        {
            "seed": 3,
            "data": data(
                "customers.csv", {"column": "status", "classes": ["stayed", "churned"]}, holdout=0.1
            ),
            "features": [feature("age", "numeric"), feature("plan", "vocabulary")],
            "model": {
                "layers": [
                    *(each for name in RULES for each in tower(name)),
                    layer("all", "concat", *(f"{name}_dense" for name in RULES)),
                    layer("thinned", "dropout", rate=0.1),
                    layer("logit", "sum"),
                ]
            },
            "optimizer": {
                "clip_norm": 2,
                "schedule": {"type": "cosine", "warmup_steps": 4, "decay_steps": 80},
                "groups": [{"variables": f"{name}_*", **rule} for name, rule in RULES.items()][1:],
                **RULES["sgd"],
            },
            "train": {"epochs": 3, "batch_size": 8, "batches_per_step": 2},
        },
        ["customers-new.csv"],
        "--ps 2 --workers 2",
        [("SIGTERM", 22)],
    ),
    "growing-tables": Case(
        {
            "data": data("clicks.jsonl clicks.tfrecord", "clicked", eval="clicks-new.jsonl"),
            "features": [
                feature("user", "hashed"),
                feature("item", "hashed"),
                feature("history", "hashed", list=True, weights="dwell"),
                feature("slot", "hashed"),
                feature("price", "numeric"),
            ],
            "model": {
                "preset": "deepfm",
                "hidden": [4],
                "activation": "tanh",
                "embedding_dim": 2,
                "combiners": {"history": "mean"},
                "shared_tables": {"items": ["item", "history"]},
            },
            "optimizer": {"type": "rowwise_adagrad", "learning_rate": 0.2},
            "tables": {
                "admit_after": 3,
                "expire_after_steps": 12,
                "groups": [{"variables": "*/slot", "admit_after": 1, "expire_after_steps": 0}],
            },
            "train": {"mode": "sync", "epochs": 2, "batch_size": 4},
        },
        ["clicks-new.jsonl", "clicks-new.tfrecord", "clicks-odd.jsonl"],
        "--ps 2 --workers 2",
        [("SIGTERM", 34)],
    ),
    "parquet": Case(
        {
            "data": data("typed", "bought", holdout=0.25),
            "features": [
                *(feature(f"{name}_text", "hashed", name) for name in AS_TEXT),
                *(feature(name, "vocabulary") for name in ["flag", "word", "count"]),
                feature("float_word", "vocabulary", "float_id"),
                feature("float_id", "identity"),
                feature("big", "identity"),
                feature("numbers", "numeric", columns=["ratio", "price", "digits", "user.age"]),
                # As 32-bit floats, 0.1 lies above its boundary and 0.7 below.
                feature("band", "bucketized", "ratio", boundaries=[0.1, 0.7]),
                feature("vector", "numeric", shape=[2]),
                feature("counts", "vocabulary", "counts.key", list=True, weights="counts.value"),
            ],
            "model": {"preset": "linear"},
            "optimizer": {"type": "adagrad", "learning_rate": 0.1},
            "train": {"epochs": 3, "batch_size": 5, "local_steps": 2},
        },
        ["typed-new", "typed-new.csv"],
        stops=[("SIGTERM", 19)],
    ),
    "dates": Case(
        {
            "data": data(
                "dates.parquet dates.csv",
                "sales",
                "number",
                holdout=0.2,
                extra_labels=[{"column": "busy", "type": "class"}],
            ),
            "features": [
                feature("days", "numeric", "zoned", date=ISO),
                feature("hour", "identity", "zoned", date=ISO, part="hour", size=24),
                feature("weekday", "identity", "naive", date=ISO, part="weekday", size=7),
                feature("naive_hour", "numeric", "naive", date=ISO, part="hour"),
                feature("born", "numeric", "day", date=ISO),
                feature(
                    "season",
                    "bucketized",
                    "written",
                    date="%d/%m/%Y",
                    part="month",
                    boundaries=[4, 10],
                ),
                feature("written_hour", "numeric", "written", date="%d/%m/%Y", part="hour"),
            ],
            "model": {
                "hidden": [6],
                "activation": "tanh",
                "heads": [
                    {"type": "regression", "log": True, "mean": 2.5, "deviation": 1.2},
                    {"type": "binary", "label": "busy", "weight": 0.5},
                ],
            },
            "optimizer": {"type": "adamw", "learning_rate": 0.02},
            "train": {"epochs": 4, "batch_size": 16},
        },
        ["dates-new.parquet", "dates-new.csv"],
    ),
    "spreadsheet": Case(
        {
            "data": data(
                "sheet.csv",
                {"column": "Note", "strip_suffix": "."},
                eval="sheet-new.csv",
                weight="Gewicht",
                units=["€", "%"],
                missing=["k.A.", "-999"],
                comment="#",
            ),
            "features": [
                feature("Preis", "numeric"),
                feature("Größe", "numeric", standardize=False),
                feature("Stadt", "vocabulary"),
                feature("listed", "vocabulary", "Stadt", values=["NA", "Köln"]),
            ],
            "model": {
                "preset": "dcn",
                "hidden": [6],
                "cross_layers": 1,
                "embedding_dim": 2,
                "class_weights": {"10": 2},
            },
            "optimizer": {"type": "nesterov", "learning_rate": 0.03, "clip_norm": 1},
            "train": {"epochs": 4, "batch_size": 10, "max_staleness": 1, "wire": "bf16"},
        },
        ["sheet-new.csv"],
        "--ps 1 --workers 2",
    ),
    "libsvm": Case(
        {
            "data": data("sparse.svm", "label", eval="sparse-new.svm", group="qid"),
            "features": [
                feature("features", "identity", list=True, weights="values"),
                feature("qid", "vocabulary"),
            ],
            "model": {"preset": "fm", "embedding_dim": 2},
            "optimizer": {"type": "adagrad"},
            "train": {
                "epochs": 3,
                "batch_size": 3,
                "local_steps": 2,
                "window": "sum",
                "local_optimizer": {"type": "sgd"},
            },
        },
        ["sparse-new.svm"],
        "--ps 2 --workers 2",
        [("SIGTERM", 42)],
    ),
    "best": Case(
        {
            "data": data("customers-later.csv", "status", eval="customers-new.csv"),
            "features": CUSTOMER[:8],
            "model": {
                "preset": "dlrm",
                "hidden": [6],
                "bottom": [3],
                "embedding_dim": 2,
                "activation": "tanh",
            },
            "optimizer": {"type": "momentum", "learning_rate": 0.05},
            "train": {"epochs": 20, "batch_size": 16},
            "evaluate": {
                "every_steps": 10,
                "min_delta": 0.05,
                "keep_best": True,
                "reduce_on_plateau": {"patience": 2, "factor": 0.5},
                "early_stopping": {"patience": 5},
            },
        },
        ["customers-new.csv"],
        stops=[("SIGTERM", 62)],
    ),
    "batch-norm": Case(
        {
            "data": {"train": "../data/pictures", "holdout": 0.25, "label": {"type": "class"}},
            "features": [
                feature(
                    "picture",
                    "image",
                    shape=[6, 6, 3],
                    mean=[0.4, 0.5, 0.6],
                    deviation=[0.3],
                    augment={"flip": ["horizontal"], "brightness": 0.2},
                )
            ],
            "model": {
                "layers": [
                    layer("stem", "conv", filters=4, size=3, padding="same", bias=False),
                    layer("norm", "batch_norm", activation="relu"),
                    layer("inner", "depthwise_conv", size=3, padding="same"),
                    layer("block", "add", "norm", "inner"),
                    layer("pool", "global_average_pool"),
                    layer("logits", "dense", units=3),
                ]
            },
            "optimizer": {"type": "momentum", "learning_rate": 0.03},
            "train": {"epochs": 6, "batch_size": 3},
        },
        ["pictures"],
        stops=[("SIGTERM", 13)],
    ),
    "deep-photos": Case(
        {
            "data": {
                "train": "../data/deep",
                "holdout": 0.25,
                "max_bad_rows": 1,
                "label": {"type": "class"},
            },
            "features": [feature("picture", "image", shape=[6, 6, 1], mean=[0.5], deviation=[0.3])],
            "model": {"preset": "linear"},
            "optimizer": {"type": "sgd", "learning_rate": 0.01},
            "train": {"epochs": 8, "batch_size": 3},
        },
        ["deep.csv"],
        stops=[("SIGTERM", 13)],
    ),
    "scans": Case(
        {
            "data": {"train": "../data/scans", "holdout": 0.25, "label": {"type": "class"}},
            "features": [feature("scan", "image", shape=[4, 4, 4, 1], mean=[125], deviation=[80])],
            "model": {"preset": "linear"},
            "optimizer": {"type": "sgd", "learning_rate": 0.01},
            "train": {"epochs": 8, "batch_size": 3},
        },
        ["scans"],
        stops=[("SIGTERM", 13)],
    ),
    "stopped-early": Case(
        {
            "data": data("train-images-idx3-ubyte", {}, eval="test-images-idx3-ubyte"),
            "features": [feature("image", "image")],
            "model": {"preset": "cnn", "filters": [3], "hidden": [6], "activation": "tanh"},
            "optimizer": {"type": "adam", "learning_rate": 0.03},
            "train": {"epochs": 50, "batch_size": 10},
            "evaluate": {"keep_best": True, "early_stopping": {"patience": 2}},
        },
        ["test-images-idx3-ubyte"],
    ),
    "toy": Case(
        {
            "model": {
                "layers": [
                    layer("a", "variable", shape=[2]),
                    layer("b", "variable", shape=[2], init={"uniform": 1}),
                    layer("a+b", "add", "a", "b"),
                ],
                "heads": [{"type": "regression", "target": 100}],
                "watch": ["a+b"],
            },
            "optimizer": {"type": "sgd", "learning_rate": 0.001},
            "train": {"max_steps": 100},
        },
        [],
        "--ps 1 --workers 2",
        [("SIGTERM", 40)],
    ),
}
