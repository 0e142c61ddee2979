"""Data sets as LightningDataModules."""

from datamodules.functions.benchmarks import BurgersBenchmark, DarcyBenchmark, NavierStokesBenchmark
from datamodules.functions.generated import GeneratedOperator
from datamodules.functions.labels import FunctionLabels
from datamodules.functions.meshes import GeneratedMeshes
from datamodules.functions.pairs import FunctionPairs
from datamodules.functions.presets import Burgers, BurgersSteps, Darcy
from datamodules.images.cifar10 import CIFAR10
from datamodules.images.digits import Digits
from datamodules.points.cloud_folder import CloudFolder
from datamodules.points.generated import GeneratedShapes
from datamodules.points.kitti_flow import KITTIFlow
from datamodules.points.labelled_scans import LabelledScans
from datamodules.points.modelnet import ModelNet
from datamodules.points.semantic_kitti import SemanticKITTI
from datamodules.tables.table import Table
from zoo.data.base import DataModule, Description, Splits
from zoo.data.points.readers.files import read_points
from zoo.data.tensors import Tensors
from zoo.errors import DataError

__all__ = [
    "CIFAR10",
    "Burgers",
    "BurgersBenchmark",
    "BurgersSteps",
    "CloudFolder",
    "Darcy",
    "DarcyBenchmark",
    "DataError",
    "DataModule",
    "Description",
    "Digits",
    "FunctionLabels",
    "FunctionPairs",
    "GeneratedMeshes",
    "GeneratedOperator",
    "GeneratedShapes",
    "KITTIFlow",
    "LabelledScans",
    "ModelNet",
    "NavierStokesBenchmark",
    "SemanticKITTI",
    "Splits",
    "Table",
    "Tensors",
    "read_points",
]
