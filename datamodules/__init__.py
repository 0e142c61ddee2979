"""Data sets as LightningDataModules."""

from datamodules.base import DataError, DataModule, Description, Splits
from datamodules.cifar10 import CIFAR10
from datamodules.digits import Digits
from datamodules.functions import (
    Burgers,
    BurgersSteps,
    Darcy,
    FunctionPairs,
    GeneratedMeshes,
    GeneratedOperator,
)
from datamodules.points.cloud_folder import CloudFolder
from datamodules.points.generated import GeneratedShapes
from datamodules.points.kitti_flow import KITTIFlow
from datamodules.points.labelled_scans import LabelledScans
from datamodules.points.modelnet import ModelNet
from datamodules.points.readers.files import read_points
from datamodules.points.semantic_kitti import SemanticKITTI
from datamodules.table import Table
from datamodules.tensors import Tensors

__all__ = [
    "CIFAR10",
    "Burgers",
    "BurgersSteps",
    "CloudFolder",
    "Darcy",
    "DataError",
    "DataModule",
    "Description",
    "Digits",
    "FunctionPairs",
    "GeneratedMeshes",
    "GeneratedOperator",
    "GeneratedShapes",
    "KITTIFlow",
    "LabelledScans",
    "ModelNet",
    "SemanticKITTI",
    "Splits",
    "Table",
    "Tensors",
    "read_points",
]
