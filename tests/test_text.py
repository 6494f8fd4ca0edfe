"""Tables of sentences and documents, through TF-IDF and an encoder."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from test_cli import run, table

from stablemil import FileError, SkippedWarning, load, read_bags, read_for, with_tfidf, write_bags
from stablemil.baselines import MILES, MeanLogistic
from stablemil.data.files.sentences import check_encoder
from stablemil.evaluation import cross_val_explain

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reviews(column="text"):
    """Every other review has a complaint, and each has a word of its own."""
    endings = ["It works well.", "Sadly, it broke."]
    texts = [
        f"I got item{n}, in May.\nIt is blue, red, and green. {endings[n % 2]}" for n in range(16)
    ]
    return pd.DataFrame({"label": np.arange(16) % 2, column: texts})


def sentences_of(bags):
    return [part.tolist() for part in bags.split(bags.annotations["text"])]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("columns", [["label", "review"], ["review", "label"], ["review"]])
def test_documents_with_commas_and_line_breaks(separator, columns):
    reviews("review")[columns].to_csv("r.csv", index=False, sep=separator)
    bags, y = read_bags("r.csv")
    expected = ["I got item3, in May.", "It is blue, red, and green.", "Sadly, it broke."]
    assert (len(bags), sentences_of(bags)[3]) == (16, expected)
    assert y[3] == 1 if "label" in columns else y is None


def test_a_quote_that_is_not_closed_swallows_no_rows():
    Path("r.csv").write_text('label,text\n1,"It broke.\n0,It works.\n1,"It is, sadly, bad."\n')
    with pytest.raises(FileError, match="Line 2"):
        read_bags("r.csv")


def test_new_sentences_without_their_documents_are_asked_about():
    frame = reviews().assign(ticket=[f"t{n}" for n in range(16)])
    frame = frame.assign(text=frame.text.str.split(r"(?<=\.)\s")).explode("text")
    model = with_tfidf(MeanLogistic()).fit(*read_bags(frame, bag_column="ticket"))
    assert len(read_for(model, frame)[0]) == 16
    with pytest.raises(FileError, match="no column 'ticket'"):
        read_for(model, frame[["text"]])
    assert len(read_for(model, frame[["text"]], text_rows="documents")[0]) == 48


def test_sentences_gather_by_document_and_keep_their_columns():
    rows = {"doc": list("abab"), "sentence_no": [0, 0, 1, 1], "speaker": list("pqqp")}
    frame = pd.DataFrame(rows | {"text": ["One. Two.", "Yes sir.", "Three now.", " "]})
    with pytest.warns(SkippedWarning, match="1 row with no text"):
        bags, y = read_bags(frame, labels={"b": "no", "a": "yes"})
    assert sentences_of(bags) == [["One. Two.", "Three now."], ["Yes sir."]]
    assert (y.tolist(), bags.annotations["speaker"].tolist()) == (["yes", "no"], list("pqq"))
    assert read_bags(frame[:3], text_rows="documents")[0].sizes.tolist() == [3, 1]


def test_text_beside_numbers_is_used_only_when_asked_for():
    frame = reviews().assign(stars=np.arange(16) / 4)
    with pytest.raises(FileError, match="--text-column text"):
        read_bags(frame)
    with pytest.warns(SkippedWarning) as caught:
        assert read_bags(frame.assign(bag=range(16)))[0].feature_names == ("stars",)
    assert "--text-column text" in str(caught[0].message)
    assert read_bags(frame, text_column="text")[0].n_instances == 48


def test_an_empty_document_is_an_empty_bag():
    frame = reviews()
    frame.loc[4, "text"] = None
    with pytest.raises(FileError, match="Bag '5' is empty"):
        read_bags(frame)


def test_no_fold_learns_a_word_of_its_test_bags():
    bags, y = read_bags(reviews())
    found = cross_val_explain(with_tfidf(MILES()), bags, y, n_folds=2)
    for fold, model in enumerate(found.models):
        known = [f"item{n}" in model[0].transformer_.vocabulary_ for n in range(16)]
        assert known == (found.predictions["fold"] != fold).tolist()
    assert set(found.instances.nlargest(8, "score")["text"]) == {"Sadly, it broke."}
    described = found._findings.bags
    assert "broke" in described.feature_names
    assert described.annotations["text"][2] == "It works well."


def test_two_commands_and_no_flag_twice():
    reviews("words").to_csv("old.csv", index=False)
    Path("new.csv").write_text("words\nIt is blue. It works well.\nA gift. Sadly it broke.\n")
    run("fit old.csv --text-column words -m MILES -o model")
    assert table(run("predict model new.csv").stdout)["prediction"].tolist() == [0, 1]
    tops = table(run("explain model new.csv --top 1 --report r.html").stdout)
    assert tops["text"][1] == "Sadly it broke."
    Path("other.csv").write_text("text\nSadly it broke.\n")
    write_bags("packed.npz", read_bags("other.csv")[0])
    for file in ("other.csv", "packed.npz"):
        assert table(run(f"predict model {file}").stdout)["prediction"].tolist() == [1]
    assert "TfidfVectorizer" in run("info model").stdout
    assert "1.000" in run("evaluate old.csv --text-column words -m MILES --folds 2").stdout
    with pytest.raises(ValueError, match="fitted on sentences"):
        load("model").predict([np.ones((2, 1))])


def test_a_missing_extra_gets_its_line(monkeypatch):
    reviews().to_csv("r.csv", index=False)
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert 'pip install "stablemil[text]"' in run(f"info r.csv --encoder {ENCODER}", 1).output
    run("info r.csv --encoder tfidf")


@pytest.mark.parametrize(
    ("module", "settings", "message"),
    [
        ("custom_st.Transformer", {}, "would run the code"),
        ("sentence_transformers.models.Transformer", {"auto_map": {}}, "code of its own"),
        ("sentence_transformers.models.Dense", {"activation_function": "os.abort"}, "os.abort"),
        (
            "sentence_transformers.models.Dense",
            {"activation_function": "torch.nn.modules.activation.Tanh"},
            "a pickle",
        ),
    ],
)
def test_an_encoder_that_brings_code_is_refused(module, settings, message):
    Path("modules.json").write_text(json.dumps([{"path": "", "type": module}]))
    Path("config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=message):
        check_encoder(".")


def test_a_model_remembers_its_encoder():
    library = pytest.importorskip("sentence_transformers")
    try:
        network = library.SentenceTransformer(ENCODER)
    except OSError:
        pytest.skip(f"needs the model {ENCODER}, which could not be downloaded")
    reviews().to_csv("old.csv", index=False)
    Path("new.csv").write_text("text\nIt runs nicely.\nAlas it fell apart.\n")
    run("fit old.csv --encoder all-MiniLM-L6-v2 -m MeanLogistic -o model")
    vectors = network.encode(["It runs nicely.", "Alas it fell apart."])
    expected = load("model").predict_proba(vectors[:, None])[:, 1]
    found = table(run("predict model new.csv").stdout)["probability_1"]
    assert_allclose(found, expected, atol=1e-4)
    assert "not made as the model's" in run("predict model new.csv --encoder tfidf", 1).output


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    pytest.importorskip("sentence_transformers")  # which fixes its own cache's place when imported
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write_encoder(folder, seed=0):
    """An untrained sentence encoder that reads 16 tokens."""
    library = pytest.importorskip("sentence_transformers")
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "it", "is", "blue", "broke", "works"]
    Path("bert").mkdir(exist_ok=True)
    Path("bert/vocab.txt").write_text("\n".join(words))
    transformers.set_seed(seed)
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=16, **sizes)
    transformers.BertModel(config).save_pretrained("bert")
    library.SentenceTransformer("bert").save(folder, create_model_card=False)


def test_the_end_of_a_long_sentence_counts(own_cache):
    write_encoder("encoder")
    texts = ["it is blue " * 20 + ending for ending in ("it works", "it broke")]
    bags, _ = read_bags(pd.DataFrame({"text": texts}), encoder="encoder")
    assert bags.sizes.tolist() == [1, 1] and not np.allclose(bags[0], bags[1], atol=1e-3)


def test_a_local_encoder_is_known_by_its_content_and_not_by_its_path(tmp_path, own_cache):
    write_encoder("jane")
    bags, y = read_bags(reviews(), encoder=str(tmp_path / "jane"))
    assert "jane" not in str(bags.recipe)
    model = MeanLogistic().fit(bags, y)
    assert_allclose(read_for(model, reviews())[0].matrix, bags.matrix)

    Path("jane").rename("moved")
    with pytest.raises(ValueError, match="--encoder FOLDER"):
        read_for(model, reviews())
    model.predict(read_for(model, reviews(), encoder="moved")[0])
    shutil.copytree("moved", "kept")
    write_encoder("moved", seed=1)
    with pytest.raises(ValueError, match="encoder 'local"):
        model.predict(read_for(model, reviews())[0])

    model.recipe_ = model.recipe_ | {"encoder": str(tmp_path / "kept")}  # as first released
    assert_allclose(model.predict(read_for(model, reviews())[0]), model.predict(bags))


def test_a_prompt_leaves_room_for_the_end_of_a_sentence(own_cache):
    write_encoder("encoder")
    settings = Path("encoder/config_sentence_transformers.json")
    prompt = {"prompts": {"query": "it " * 6}, "default_prompt_name": "query"}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | prompt))
    texts = ["it " * n + end for n in range(1, 20) for end in ("works", "broke")]
    vectors = read_bags(pd.DataFrame({"text": texts}), encoder="encoder")[0].matrix
    assert (abs(vectors[::2] - vectors[1::2]).max(axis=1) > 1e-4).all()


def test_the_device_reaches_the_encoder(own_cache, monkeypatch):
    write_encoder("encoder")
    library, devices = sys.modules["sentence_transformers"], []
    build = library.SentenceTransformer.__init__

    def noting(self, *arguments, device=None, **options):
        devices.append(device)
        build(self, *arguments, device=device, **options)

    monkeypatch.setattr(library.SentenceTransformer, "__init__", noting)
    reviews().to_csv("a.csv", index=False)
    how = "a.csv --encoder encoder --device cpu"
    learning = f"{how} -m MeanLogistic --pos-label {reviews()['label'][0]}"
    for command in (f"info {how}", f"fit {learning} -o m"):
        run(command)
    run("predict m a.csv --device cpu")
    assert devices == ["cpu"] * 3
    read_bags("a.csv", encoder="encoder")
    assert devices[3:] == [None]
