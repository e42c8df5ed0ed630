"""Speech, time series and recurrent models."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.support import token_loss
from tests.zoo.case import (
    ROWS,
    SEQ2SEQ,
    SHALLOW,
    VOCABULARY,
    case,
    classes,
    labels_of,
    normal,
    padding_mask,
    task,
    text,
)

WAVES = SHALLOW | {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (4, 2), "vocab_size": VOCABULARY}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
PATCHES = {"num_input_channels": 2, "context_length": 16, "patch_length": 4, "patch_stride": 4, "prediction_length": 4}


@case("speech", torch.float32)
def wav2vec2_ctc():
    """With SpecAugment, which draws from NumPy, and LayerDrop."""
    config = hf.Wav2Vec2Config(**WAVES, mask_time_prob=0.2, mask_time_length=2, ctc_loss_reduction="mean")
    audio = {"input_values": normal(96), "attention_mask": padding_mask(96, shortest=64).long()}
    return task(hf.Wav2Vec2ForCTC(config), audio | {"labels": labels_of(text(3))})


@case("speech")
def hubert_classifier():
    config = hf.HubertConfig(**WAVES, apply_spec_augment=False, layerdrop=0.0, classifier_proj_size=8, num_labels=3)
    return task(hf.HubertForSequenceClassification(config), {"input_values": normal(64), "labels": classes(3)})


@case("speech")
def whisper():
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    sizes = {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 8, "vocab_size": VOCABULARY}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**SEQ2SEQ, **tokens, **sizes, init_std=0.2))
    return task(model, {"input_features": normal(4, 12), "labels": labels_of(text(5))})


@case("time series", batch_norm=True)
def patch_tst():
    sizes = {"d_model": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "ffn_dim": 8}
    model = hf.PatchTSTForPrediction(hf.PatchTSTConfig(**PATCHES, **sizes, ff_dropout=0.1))
    return task(model, {"past_values": normal(16, 2), "future_values": normal(4, 2)})


@case("time series")
def patch_ts_mixer():
    model = hf.PatchTSMixerForPrediction(hf.PatchTSMixerConfig(**PATCHES, d_model=8, num_layers=1))
    return task(model, {"past_values": normal(16, 2), "future_values": normal(4, 2)})


@case("time series")
def time_series_transformer():
    """A series with nothing observed is scaled by the mean of the batch."""
    sizes = {"prediction_length": 3, "context_length": 4, "lags_sequence": [1, 2], "num_time_features": 1}
    model = hf.TimeSeriesTransformerForPrediction(hf.TimeSeriesTransformerConfig(**SEQ2SEQ, **sizes))
    observed = torch.ones(ROWS, 6)
    observed[13::16] = 0
    past = {"past_values": normal(6), "past_time_features": normal(6, 1), "past_observed_mask": observed}
    future = {"future_values": normal(3), "future_time_features": normal(3, 1)}
    return task(model, past | future | {"future_observed_mask": padding_mask(3, 1).double()})


@case("time series", parallel=True)
def temporal_convolutions():
    def block(dilation):
        convolution = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 2, dilation=dilation))
        return nn.Sequential(nn.ConstantPad1d((dilation, 0), 0.0), convolution, nn.ReLU(), nn.Dropout1d(0.1))

    def pinball(output, target):
        error, quantiles = target - output, torch.tensor([[0.1], [0.5], [0.9]], dtype=output.dtype)
        return torch.maximum(quantiles * error, (quantiles - 1) * error).mean()

    model = nn.Sequential(nn.Conv1d(2, 8, 1), block(1), block(2), nn.Conv1d(8, 3, 1))
    return task(model, (normal(2, 6), normal(1, 6)), loss=pinball)


class Recurrent(nn.Module):
    def __init__(self, kind, outputs, **options):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(VOCABULARY, 8), kind(8, 8, **options)
        self.head = nn.Linear(8 * (1 + self.cell.bidirectional), outputs)

    def forward(self, tokens, state=None):
        hidden, state = self.cell(self.embedding(tokens), state)
        return self.head(hidden), state


@case("recurrent")
def lstm_tagger():
    model = Recurrent(nn.LSTM, 3, num_layers=2, dropout=0.1, batch_first=True)
    data = (classes(VOCABULARY, 6), classes(3, 6).masked_fill(~padding_mask(6), -100))
    return task(model, data, step=lambda model, batch: token_loss(model(batch[0])[0], batch[1]))


@case("recurrent")
def lstm_with_carried_state():
    state = None

    def step(model, batch):
        nonlocal state
        if state is not None and state[0].shape[1] != len(batch[0]):
            state = None
        logits, state = model(batch[0].T, state)
        state = tuple(part.detach() for part in state)
        return token_loss(logits, batch[1].T)

    return task(Recurrent(nn.LSTM, VOCABULARY), (classes(VOCABULARY, 6), classes(VOCABULARY, 6)), step=step)


@case("recurrent")
def packed_gru():
    def step(model, batch):
        inputs, lengths = model.embedding(batch["input_ids"]), batch["attention_mask"].sum(1)
        _, last = model.cell(nn.utils.rnn.pack_padded_sequence(inputs, lengths, True, enforce_sorted=False))
        return F.cross_entropy(model.head(torch.cat(tuple(last), 1)), batch["labels"])

    return task(Recurrent(nn.GRU, 3, bidirectional=True), text() | {"labels": classes(3)}, step=step)


@case("recurrent")
def gru_cut_to_the_longest_row():
    def step(model, batch):
        tokens, lengths, labels = batch
        return F.cross_entropy(model(tokens[:, : lengths.max()])[0][:, -1], labels)

    return task(
        Recurrent(nn.GRU, 3, batch_first=True), (classes(VOCABULARY, 12), 1 + classes(11), classes(3)), step=step
    )
