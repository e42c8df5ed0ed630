"""PyTorch Geometric's operators, each with small inputs. `benchmarks/operators.py` runs the same table."""

from functools import partial

import torch
import torch_geometric.nn as G
from torch import nn
from torch_geometric import utils
from torch_geometric.data import Batch, Data
from torch_geometric.nn import aggr, attention, functional

NODES, EDGES, WIDTH, OUT = 10, 24, 6, 4
PAPERS = (["author", "paper"], [("author", "writes", "paper"), ("paper", "by", "author")])


def draw_inputs():
    """Two graphs of 4 and 6 nodes, in every form that an operator asks for."""
    batch = torch.tensor([0] * 4 + [1] * 6)
    pairs = ((batch[:, None] == batch) & ~torch.eye(NODES, dtype=torch.bool)).nonzero()
    edges = pairs[torch.randperm(len(pairs))[:EDGES].sort().values].T.contiguous()
    x, writes = torch.randn(NODES, WIDTH), torch.tensor([[0, 1, 2, 3, 0], [0, 1, 2, 4, 5]])
    adjacency = torch.rand(2, 5, 5)
    neighbours = torch.tensor([[(edge + step) % NODES, edge] for edge in range(NODES) for step in (1, 2, 3, 4)])
    return {
        "x": x,
        "x0": torch.randn(NODES, WIDTH),
        "positive": torch.rand(NODES, WIDTH) + 0.5,
        "layers": torch.randn(NODES, 3, WIDTH),
        "pair": (x, torch.randn(NODES, WIDTH)),
        "pos": torch.randn(NODES, 3),
        "normal": nn.functional.normalize(torch.randn(NODES, 3)),
        "edges": edges,
        "reversed": edges.flip(0),
        "mesh": neighbours.T.contiguous(),
        "weight": torch.rand(EDGES) + 0.5,
        "attr": torch.rand(EDGES, 3),
        "wide_attr": torch.randn(EDGES, WIDTH),
        "edge_type": torch.arange(EDGES) % 2,
        "node_type": torch.arange(NODES) % 2,
        "colours": torch.arange(NODES) % 3,
        "batch": batch,
        "cluster": torch.arange(NODES) // 2,
        "graph": Batch.from_data_list([Data(x=x[:4], edge_index=writes[:, :3]), Data(x=x[4:], edge_index=writes)]),
        "x_dict": {"author": x[:4].clone(), "paper": x[4:].clone()},
        "edge_dict": dict(zip(PAPERS[1], (writes, writes.flip(0)), strict=True)),
        "dense": torch.randn(2, 5, WIDTH),
        "adjacency": adjacency + adjacency.mT,
        "assignment": torch.randn(2, 5, 3),
        "mask": torch.arange(5) < torch.tensor([[4], [5]]),
        "times": torch.rand(NODES),
        "scores": torch.randn(NODES),
        "heads": torch.randint(NODES, (7,)),
        "relations": torch.randint(3, (7,)),
        "tails": torch.randint(NODES, (7,)),
        "sparse": utils.to_torch_csr_tensor(edges, size=NODES),
        "none": None,
    }


def mlp(inputs=WIDTH, outputs=OUT):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def make(kind, *arguments, **options):
    return lambda: kind(*arguments, **options)


def layer(kind, *arguments, **options):
    return make(kind, WIDTH, OUT, *arguments, **options)


def function(op, **options):
    return lambda: partial(op, **options)


def kge_loss(kind):
    return lambda: kind(NODES, 3, WIDTH).loss


DEGREES = torch.tensor([1, 2, 4, 3])
SCALERS = ["identity", "amplification"]
TRIPLES = "heads relations tails"

# group: {name: (a function that makes the operator, the names of its inputs)}
GROUPS = {
    "Convolutions": {
        "SimpleConv": (G.SimpleConv, "x edges weight"),
        "GCNConv": (layer(G.GCNConv), "x edges weight"),
        "GCNConv, lazy": (make(G.GCNConv, -1, OUT), "x edges"),
        "GCNConv, sparse adjacency": (layer(G.GCNConv), "x sparse"),
        "ChebConv": (layer(G.ChebConv, 3), "x edges weight"),
        "SAGEConv": (layer(G.SAGEConv), "x edges"),
        "SAGEConv, bipartite and lazy": (make(G.SAGEConv, (-1, -1), OUT, "max"), "pair edges"),
        "GraphConv": (layer(G.GraphConv), "x edges weight"),
        "GatedGraphConv": (make(G.GatedGraphConv, WIDTH, 2), "x edges"),
        "ResGatedGraphConv": (layer(G.ResGatedGraphConv), "x edges"),
        "GATConv": (layer(G.GATConv, 2, dropout=0.3, edge_dim=3), "x edges attr"),
        "GATv2Conv": (layer(G.GATv2Conv, 2), "x edges"),
        "TransformerConv": (layer(G.TransformerConv, 2, beta=True), "x edges"),
        "AGNNConv": (G.AGNNConv, "x edges"),
        "TAGConv": (layer(G.TAGConv), "x edges"),
        "GINConv": (lambda: G.GINConv(mlp(), train_eps=True), "x edges"),
        "GINEConv": (lambda: G.GINEConv(mlp()), "x edges wide_attr"),
        "ARMAConv": (layer(G.ARMAConv, 2, 2), "x edges"),
        "SGConv": (layer(G.SGConv, 2), "x edges"),
        "SSGConv": (layer(G.SSGConv, 0.1, 2), "x edges"),
        "APPNP": (make(G.APPNP, 2, 0.2), "x edges"),
        "MFConv": (layer(G.MFConv, 3), "x edges"),
        "RGCNConv": (layer(G.RGCNConv, 2), "x edges edge_type"),
        "FastRGCNConv": (layer(G.FastRGCNConv, 2), "x edges edge_type"),
        "RGATConv": (layer(G.RGATConv, 2), "x edges edge_type"),
        "SignedConv": (layer(G.SignedConv, True), "x edges reversed"),
        "DNAConv": (make(G.DNAConv, WIDTH, 2), "layers edges"),
        "PointNetConv": (lambda: G.PointNetConv(mlp(WIDTH + 3)), "x pos edges"),
        "GMMConv": (layer(G.GMMConv, 3, 2), "x edges attr"),
        "NNConv": (lambda: G.NNConv(WIDTH, OUT, mlp(3, WIDTH * OUT)), "x edges attr"),
        "CGConv": (make(G.CGConv, WIDTH, 3, batch_norm=True), "x edges attr"),
        "EdgeConv": (lambda: G.EdgeConv(mlp(2 * WIDTH)), "x edges"),
        "PPFConv": (lambda: G.PPFConv(mlp(WIDTH + 4)), "x pos normal edges"),
        "FeaStConv": (layer(G.FeaStConv, 2), "x edges"),
        "PointTransformerConv": (layer(G.PointTransformerConv), "x pos edges"),
        "HypergraphConv": (layer(G.HypergraphConv), "x edges"),
        "LEConv": (layer(G.LEConv), "x edges"),
        "PNAConv": (layer(G.PNAConv, ["mean", "max", "std"], SCALERS, DEGREES), "x edges"),
        "ClusterGCNConv": (layer(G.ClusterGCNConv), "x edges"),
        "GENConv": (layer(G.GENConv, learn_t=True), "x edges"),
        "GCN2Conv": (make(G.GCN2Conv, WIDTH, 0.1), "x x0 edges"),
        "WLConv": (G.WLConv, "colours edges"),
        "WLConvContinuous": (G.WLConvContinuous, "x edges weight"),
        "FiLMConv": (layer(G.FiLMConv), "x edges"),
        "SuperGATConv": (layer(G.SuperGATConv), "x edges"),
        "FAConv": (make(G.FAConv, WIDTH), "x x0 edges"),
        "EGConv": (layer(G.EGConv, num_heads=2, num_bases=2), "x edges"),
        "PDNConv": (layer(G.PDNConv, 3, 8), "x edges attr"),
        "GeneralConv": (layer(G.GeneralConv, attention=True), "x edges"),
        "HGTConv": (layer(G.HGTConv, PAPERS), "x_dict edge_dict"),
        "HEATConv": (layer(G.HEATConv, 2, 2, 3, 3, 3), "x edges node_type edge_type attr"),
        "HeteroConv": (lambda: G.HeteroConv({k: G.SAGEConv(WIDTH, OUT) for k in PAPERS[1]}), "x_dict edge_dict"),
        "HANConv": (layer(G.HANConv, PAPERS), "x_dict edge_dict"),
        "LGConv": (G.LGConv, "x edges"),
        "PointGNNConv": (lambda: G.PointGNNConv(mlp(WIDTH, 3), mlp(WIDTH + 3), mlp(OUT, WIDTH)), "x pos edges"),
        "GPSConv": (lambda: G.GPSConv(WIDTH, G.GCNConv(WIDTH, WIDTH), 2), "x edges batch"),
        "AntiSymmetricConv": (make(G.AntiSymmetricConv, WIDTH), "x edges"),
        "DirGNNConv": (lambda: G.DirGNNConv(G.SAGEConv(WIDTH, OUT)), "x edges"),
        "MixHopConv": (layer(G.MixHopConv), "x edges"),
        "MeshCNNConv": (layer(G.MeshCNNConv), "x mesh"),
        "GravNetConv": (layer(G.GravNetConv, 3, 4, 2), "x"),
        "SplineConv": (layer(G.SplineConv, 3, 2), "x edges attr"),
        "DynamicEdgeConv": (lambda: G.DynamicEdgeConv(mlp(2 * WIDTH), 2), "x"),
        "XConv": (layer(G.XConv, 3, 2), "x pos"),
        "PANConv": (layer(G.PANConv, 2), "x edges"),
    },
    "Aggregations": {
        "SumAggregation": (aggr.SumAggregation, "x batch"),
        "MeanAggregation": (aggr.MeanAggregation, "x batch"),
        "MaxAggregation": (aggr.MaxAggregation, "x batch"),
        "MinAggregation": (aggr.MinAggregation, "x batch"),
        "MulAggregation": (aggr.MulAggregation, "x batch"),
        "VarAggregation": (aggr.VarAggregation, "x batch"),
        "StdAggregation": (aggr.StdAggregation, "x batch"),
        "SoftmaxAggregation": (make(aggr.SoftmaxAggregation, learn=True), "x batch"),
        "PowerMeanAggregation": (make(aggr.PowerMeanAggregation, 2.0, learn=True), "positive batch"),
        "MedianAggregation": (aggr.MedianAggregation, "x batch"),
        "QuantileAggregation": (make(aggr.QuantileAggregation, 0.3), "x batch"),
        "MultiAggregation": (make(aggr.MultiAggregation, ["sum", "max", "std"]), "x batch"),
        "LSTMAggregation": (layer(aggr.LSTMAggregation), "x batch"),
        "GRUAggregation": (layer(aggr.GRUAggregation), "x batch"),
        "Set2Set": (make(aggr.Set2Set, WIDTH, 2), "x batch"),
        "DegreeScalerAggregation": (make(aggr.DegreeScalerAggregation, ["sum", "max"], SCALERS, DEGREES), "x batch"),
        "SortAggregation": (make(aggr.SortAggregation, 3), "x batch"),
        "GraphMultisetTransformer": (make(aggr.GraphMultisetTransformer, WIDTH, 2), "x batch"),
        "AttentionalAggregation": (lambda: aggr.AttentionalAggregation(mlp(WIDTH, 1), mlp()), "x batch"),
        "EquilibriumAggregation": (layer(aggr.EquilibriumAggregation, [8], 2), "x batch"),
        "MLPAggregation": (layer(aggr.MLPAggregation, 6, num_layers=1), "x batch"),
        "DeepSetsAggregation": (lambda: aggr.DeepSetsAggregation(mlp(), mlp(OUT)), "x batch"),
        "SetTransformerAggregation": (make(aggr.SetTransformerAggregation, WIDTH), "x batch"),
        "LCMAggregation": (layer(aggr.LCMAggregation), "x batch"),
        "VariancePreservingAggregation": (aggr.VariancePreservingAggregation, "x batch"),
    },
    "Norms": {
        "BatchNorm": (make(G.BatchNorm, WIDTH), "x"),
        "HeteroBatchNorm": (make(G.HeteroBatchNorm, WIDTH, 2), "x node_type"),
        "InstanceNorm": (make(G.InstanceNorm, WIDTH, affine=True, track_running_stats=True), "x batch"),
        "LayerNorm": (make(G.LayerNorm, WIDTH), "x batch"),
        "HeteroLayerNorm": (make(G.HeteroLayerNorm, WIDTH, 2), "x node_type"),
        "GraphNorm": (make(G.GraphNorm, WIDTH), "x batch"),
        "GraphSizeNorm": (G.GraphSizeNorm, "x batch"),
        "PairNorm": (G.PairNorm, "x batch"),
        "MeanSubtractionNorm": (G.MeanSubtractionNorm, "x batch"),
        "MessageNorm": (make(G.MessageNorm, True), "x x0"),
        "DiffGroupNorm": (make(G.DiffGroupNorm, WIDTH, 2), "x"),
    },
    "Pooling": {
        "global_add_pool": (function(G.global_add_pool), "x batch"),
        "global_mean_pool": (function(G.global_mean_pool), "x batch"),
        "global_max_pool": (function(G.global_max_pool), "x batch"),
        "TopKPooling": (make(G.TopKPooling, WIDTH), "x edges none batch"),
        "SAGPooling": (make(G.SAGPooling, WIDTH), "x edges none batch"),
        "EdgePooling": (make(G.EdgePooling, WIDTH), "x edges batch"),
        "ClusterPooling": (make(G.ClusterPooling, WIDTH), "x edges batch"),
        "ASAPooling": (make(G.ASAPooling, WIDTH), "x edges"),
        "MemPooling": (layer(G.MemPooling, 2, 2), "x batch"),
        "max_pool": (function(G.max_pool), "cluster graph"),
        "avg_pool": (function(G.avg_pool), "cluster graph"),
        "max_pool_x": (function(G.max_pool_x), "cluster x batch"),
        "avg_pool_x": (function(G.avg_pool_x), "cluster x batch"),
        "max_pool_neighbor_x": (function(G.max_pool_neighbor_x), "graph"),
        "avg_pool_neighbor_x": (function(G.avg_pool_neighbor_x), "graph"),
        "voxel_grid": (function(G.voxel_grid, size=1.0), "pos"),
        "knn_interpolate": (function(G.knn_interpolate), "x pos normal"),
    },
    "Dense layers": {
        "Linear": (make(G.Linear, -1, OUT), "x"),
        "HeteroLinear": (layer(G.HeteroLinear, 2), "x node_type"),
        "HeteroDictLinear": (layer(G.HeteroDictLinear, PAPERS[0]), "x_dict"),
        "DenseGCNConv": (layer(G.DenseGCNConv), "dense adjacency mask"),
        "DenseGINConv": (lambda: G.DenseGINConv(mlp()), "dense adjacency mask"),
        "DenseGraphConv": (layer(G.DenseGraphConv), "dense adjacency mask"),
        "DenseSAGEConv": (layer(G.DenseSAGEConv), "dense adjacency mask"),
        "DenseGATConv": (layer(G.DenseGATConv, 2), "dense adjacency mask"),
        "dense_diff_pool": (function(G.dense_diff_pool), "dense adjacency assignment mask"),
        "dense_mincut_pool": (function(G.dense_mincut_pool), "dense adjacency assignment mask"),
        "DMoNPooling": (make(G.DMoNPooling, WIDTH, 3), "dense adjacency mask"),
        "PerformerAttention": (make(attention.PerformerAttention, WIDTH, 2, 4), "dense mask"),
        "SGFormerAttention": (make(attention.SGFormerAttention, WIDTH, 2, 4), "dense mask"),
    },
    "Encodings": {
        "PositionalEncoding": (make(G.PositionalEncoding, WIDTH), "times"),
        "TemporalEncoding": (make(G.TemporalEncoding, WIDTH), "times"),
    },
    "Knowledge-graph embeddings": {
        "TransE": (make(G.TransE, NODES, 3, WIDTH), TRIPLES),
        "ComplEx": (make(G.ComplEx, NODES, 3, WIDTH), TRIPLES),
        "DistMult": (make(G.DistMult, NODES, 3, WIDTH), TRIPLES),
        "RotatE": (make(G.RotatE, NODES, 3, WIDTH), TRIPLES),
        "TransE.loss": (kge_loss(G.TransE), TRIPLES),
        "ComplEx.loss": (kge_loss(G.ComplEx), TRIPLES),
    },
    "Losses and functions": {
        "bro": (function(functional.bro), "x batch"),
        "gini": (function(functional.gini), "x"),
        "softmax": (function(utils.softmax), "scores batch"),
        "to_dense_batch": (function(utils.to_dense_batch), "x batch"),
    },
}
OPERATORS = {name: entry for group in GROUPS.values() for name, entry in group.items()}
# They need SciPy or PyG's compiled extensions, which no extra of truefit installs.
NEED_A_PACKAGE = {"GravNetConv", "SplineConv", "DynamicEdgeConv", "XConv", "PANConv", "voxel_grid", "knn_interpolate"}
NEED_A_PACKAGE |= {"ClusterPooling"}


def case(name, seed=0):
    """The operator and its inputs."""
    torch.manual_seed(seed)
    build, wanted = OPERATORS[name]
    inputs = draw_inputs()
    return build(), tuple(inputs[key] for key in wanted.split())
