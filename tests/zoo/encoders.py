"""Text encoders and their heads."""

import torch
import torch.nn.functional as F
import transformers as hf

from tests.zoo.case import (
    BATCH,
    ROWS,
    SHALLOW,
    SMALL,
    VOCABULARY,
    case,
    classes,
    labels_of,
    mean_pool,
    normal,
    task,
    text,
)

TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": 40, "pad_token_id": 0}


def masked_text(length=6):
    tokens = text(length)
    hidden = torch.rand(ROWS, length) < 0.3
    labels = labels_of(tokens).masked_fill(~hidden, -100)
    return tokens | {"input_ids": tokens["input_ids"].masked_fill(labels >= 0, 1), "labels": labels}


def bert_model(sizes=SHALLOW):
    return hf.BertModel(hf.BertConfig(**sizes, **TEXT), add_pooling_layer=False)


def embed(model, tokens):
    return F.normalize(mean_pool(model(**tokens).last_hidden_state, tokens["attention_mask"]), dim=-1)


@case("encoder", parallel=True)
def bert():
    return task(hf.BertForMaskedLM(hf.BertConfig(**SMALL, **TEXT)), masked_text())


@case("encoder", parallel=True)
def roberta_classifier():
    model = hf.RobertaForSequenceClassification(hf.RobertaConfig(**SMALL, **TEXT, num_labels=3))
    return task(model, text() | {"labels": classes(3)})


@case("encoder", parallel=True)
def distilbert_for_questions():
    config = hf.DistilBertConfig(**TEXT, dim=16, n_layers=2, n_heads=2, hidden_dim=16, initializer_range=0.2)
    # An answer that lies past the text is ignored.
    spans = {"start_positions": classes(2), "end_positions": classes(8)}
    return task(hf.DistilBertForQuestionAnswering(config), text() | spans)


@case("encoder", torch.float32)
def electra_discriminator():
    config = hf.ElectraConfig(**SHALLOW, **TEXT, embedding_size=8)
    return task(hf.ElectraForPreTraining(config), text() | {"labels": classes(2, 6)})


@case("encoder")
def deberta_tagger():
    config = hf.DebertaV2Config(**SHALLOW, **TEXT, relative_attention=True, pos_att_type=["c2p", "p2c"], num_labels=3)
    tokens = text()
    labels = classes(3, 6).masked_fill(tokens["attention_mask"] == 0, -100)
    return task(hf.DebertaV2ForTokenClassification(config), tokens | {"labels": labels})


@case("encoder")
def albert_multiple_choice():
    model = hf.AlbertForMultipleChoice(hf.AlbertConfig(**SMALL, **TEXT, embedding_size=8, hidden_dropout_prob=0.1))
    first, second = text(), text()
    return task(model, {name: torch.stack([first[name], second[name]], 1) for name in first} | {"labels": classes(2)})


@case("encoder")
def bert_hidden_states():
    def step(model, batch):
        return F.mse_loss(model(batch[0], output_hidden_states=True).hidden_states[-2], batch[1])

    return task(bert_model(SMALL), (classes(VOCABULARY, 6), normal(6, 16)), step=step)


@case("encoder")
def in_batch_negatives():
    def step(model, batch):
        scores = 20 * embed(model, batch["query"]) @ embed(model, batch["answer"]).T
        return F.cross_entropy(scores, torch.arange(len(scores)))

    def rows(tokens):
        return [{name: column[row] for name, column in tokens.items()} for row in range(ROWS)]

    return task(bert_model(), {"query": rows(text(5)), "answer": rows(text(7))}, step=step)


@case("equal sizes")
def square_bert():
    sizes = SHALLOW | dict.fromkeys(("hidden_size", "num_attention_heads", "intermediate_size"), BATCH)
    return task(hf.BertForMaskedLM(hf.BertConfig(**sizes, **TEXT | {"vocab_size": BATCH})), masked_text(BATCH))
