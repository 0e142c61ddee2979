# The prose of each card. Its scores are in the model's file, where scripts/pretrained.py puts them.

antiderivative/operator:
  <<: &generated
    data: >-
      Generated: draws of a Gaussian process on [0, 1], of unit variance and length scale 0.05, at 256
      cell centres, with exact targets. The further test sets are the same functions on finer grids.
    terms: No outside data.
    limits: >-
      It has seen only smooth functions on [0, 1]. The score does not hold for rougher ones, or for
      ones with jumps.
  summary: From a function on [0, 1] to its integral from 0 to t.

derivative/operator:
  <<: *generated
  summary: From a function on [0, 1] to its derivative.

fourier/operator:
  <<: *generated
  summary: >-
    From a function on [0, 1] to the real and the imaginary part of its Fourier transform, at
    frequencies from 0 to 10.

laplace/operator:
  <<: *generated
  summary: From a function on [0, 1] to its Laplace transform, at p from 0 to 20.

spectrum/operator:
  <<: *generated
  summary: From a function on [0, 1] to its power spectral density, at frequencies from 0 to 10.
  limits: >-
    It has seen only smooth functions on [0, 1], of unit variance. The operator is quadratic, so the
    score holds neither for rougher functions nor for other amplitudes.

meshes/operator:
  summary: >-
    From a source f on a mesh's nodes and a scalar c to the u that solves -Laplacian(u) + c u = f,
    with u = 0 on the edge.
  data: >-
    Generated: each sample has its own shape within [-1, 1]², about 256 nodes of its own and an exact
    solution. The further test set has about 1,024 nodes.
  terms: No outside data.
  limits: >-
    The shapes are mildly bent disks about the origin, without holes or corners, and the nodes cover
    them almost evenly. c is from 0 to 30, and each solution is a sum of eight smooth waves.

burgers/operator:
  <<: &burgers
    data: >-
      The small Burgers set of the neuraloperator package, made by its authors: 17 frames at 16 points
      of a periodic line.
    terms: &neuraloperator The data comes with the neuraloperator package, under its MIT licence.
  summary: From an initial state of Burgers' equation to the next 16 frames at once.
  limits: >-
    It knows one viscosity and one time step, and has seen nothing finer than 16 points. No other
    resolution was scored. The score is not comparable with those of papers, which use finer grids.

burgers/stepper:
  <<: *burgers
  summary: >-
    From a state of Burgers' equation to the next frame. The score is that of a rollout of 16 frames.
  limits: >-
    It knows one viscosity and one time step, and always steps on 16 points: a finer grid is
    interpolated, and gains no detail. Neither another resolution nor a longer rollout was scored. The
    score is not comparable with those of papers, which use finer grids.

darcy/operator:
  <<: &darcy
    data: >-
      The small Darcy set of the neuraloperator package, made by its authors. It trains at 16 by 16,
      and is tested there and at 32 by 32.
    terms: *neuraloperator
    limits: >-
      The medium is 0 or 1, and not a permeability in physical units. The forcing is fixed, and the
      answer has one value on the whole edge, since it is a sum of sines. The score is not comparable
      with those of papers, which use finer grids.
  summary: From a two-phase medium on the unit square to the pressure of its Darcy flow.

darcy/operator-nngp:
  <<: *darcy
  summary: >-
    The NNGP of the Darcy network, on 204 features for each of its 225 output modes. The file holds no
    standard deviations.

cifar10/continuous-mlp:
  <<: &cifar10
    data: >-
      CIFAR-10, collected and labelled by Krizhevsky, Nair and Hinton, in full. A tenth of the training
      images was held out for validation.
    terms: Cite Krizhevsky's report, Learning Multiple Layers of Features from Tiny Images (2009).
    limits: >-
      It sees 32 by 32 pixels, and names one of its ten classes for any picture at all. It is small,
      briefly trained and not tuned: a baseline for its twin, and far from the best on CIFAR-10.
  summary: A continuous MLP with affine pieces, which sorts small colour images into ten classes.
  limits: >-
    It sees 32 by 32 pixels, and names one of its ten classes for any picture at all. It knows nothing of
    which pixels are neighbours, so it is far behind a ConvNet. Its twins saw no augmented images.

cifar10/convnet:
  <<: *cifar10
  summary: A ConvNet with global average pooling, which sorts small colour images into ten classes.

cifar10/blurred-convnet:
  <<: *cifar10
  summary: Two blurred convolutions on whitened patches, which sort small colour images into ten classes.
  data: >-
    CIFAR-10, collected and labelled by Krizhevsky, Nair and Hinton, in full. 1,000 of the training
    images were held out for validation.
  limits: >-
    It sees 32 by 32 pixels, and names one of its ten classes for any picture at all. Its architecture
    was chosen for its twin, and deeper networks do better on CIFAR-10.

modelnet10/pccn:
  summary: Continuous convolutions that sort a mesh or a cloud, in any pose, into ten classes of furniture.
  <<: &modelnet
    data: >-
      ModelNet10, made and labelled by Wu et al. at Princeton. This copy is reduced, to 3,928 of the
      3,991 training shapes and 899 of the 908 test shapes, with 1,024 points each. So the score is not
      comparable with a paper's.
    terms: Non-commercial. ModelNet is for academic research only, so treat these weights likewise.
  limits: >-
    It has seen CAD models with made-up cuts, holes, noise and outliers, and no real scan. Give it one
    object, without its floor or its neighbours. It names one of its ten classes for anything.
    With a quarter cut away and 1% outliers it loses 3.4 points.

modelnet10/pccn-aligned:
  summary: Continuous convolutions for upright shapes that face along one axis, as papers test them.
  <<: *modelnet
  limits: >-
    It is wrong for most shapes in another pose, with no warning: take modelnet10/pccn for those.
    The heading counts too, and `--up y` does not restore it: chairs and beds face along y, and sofas and
    monitors along x. It has seen made-up cuts, holes, noise and outliers, and no real scan.

kitti/pccn-segmentation:
  <<: &kitti
    terms: Non-commercial. So are KITTI and SemanticKITTI, so treat these weights likewise.
  summary: A U-Net of continuous convolutions that gives each point of a lidar scan one of 19 classes.
  data: >-
    SemanticKITTI, labelled by Behley et al. on the KITTI scans of Geiger et al. This copy is reduced, to
    frames 0, 1, 8 and 9 of each sequence, with coordinates rounded to 1 mm. It is tested on sequence
    08. So the score is not comparable with a paper's.
  limits: >-
    It has seen 40 scans of one 64-beam lidar on a car's roof, in metres and with the sensor at the
    origin, also with fewer beams and without remission. Aerial or merged surveys need fine-tuning. It
    confuses road with sidewalk, and hardly finds parking or bicycles. The four test scans hold 14 of
    the 19 classes, and the others count as 0 in the mIoU. Three seeds have a mean of 35.0.

kitti/pccn-flow:
  <<: *kitti
  summary: From two lidar scans to the motion of each point of the first, with the scene and by itself.
  data: >-
    Pairs of the KITTI scans of Geiger et al., with motions derived from the poses and labels of
    SemanticKITTI by Behley et al. This copy is reduced, to two pairs of each sequence. It was trained
    on 16 pairs in three variants, and on 192 that were made up from them. It is tested on sequence 08,
    and "held out" is sequences 01 and 04. The other lidar and the still scene are simulated from
    those three. So the scores are not comparable with a paper's.
  limits: >-
    Geometry without weights finds all motions, and the network only chooses among them. Objects move
    level and rigidly, by up to 3.5 m, with z up. The sensor turns by up to 15 degrees between the
    scans. It has seen streets in eight places, and no real scan
    of another lidar. The truth is itself uncertain by about 2 cm, and by 3 to 4 cm on objects.

kitti/pccn-rigid-flow:
  <<: *kitti
  summary: The motion between two consecutive lidar scans, by a network that is differentiable throughout.
  data: >-
    Pairs of the KITTI scans of Geiger et al., with motions derived from the poses and labels of
    SemanticKITTI by Behley et al. This copy is reduced, to two pairs of each sequence, and each pair
    counts in three variants. It is tested on sequence 08. So the score is not comparable with a
    paper's.
  limits: >-
    ICP does better. The score is mostly that of the network's built-in rigid fit, and it has not
    learnt to follow moving objects. It has seen 20 pairs of one 64-beam lidar on a car, 0.1 s apart.
    It has no exact twin, and its twin by Monte Carlo has not been scored.

darcy-85/operator:
  summary: >-
    From a coefficient of 3s and 12s on the unit square, on a grid with both edges, to the pressure of
    its Darcy flow.
  data: >-
    Generated by the recipe of Li et al. (2021), and not the same file as theirs. It is solved at 421
    by 421, trains at 85 by 85, and is tested there and on two finer grids.
  terms: No outside data.
  limits: >-
    It has seen only these two values, a source of 1, and a pressure of 0 on the edge. It reads 32
    modes along each axis, so a finer structure of the medium is lost.

burgers-1024/operator:
  summary: From the start of Burgers' equation, periodic on [0, 2 pi], to its state at time 1.
  data: >-
    Generated by the recipe of Li et al. (2021), and not the same file as theirs. It trains at 1,024
    points, and is tested there and at 4,096.
  terms: No outside data.
  limits: >-
    The viscosity is 0.1. The starts have the mean 0 and a standard deviation near 0.6, and the error is
    several times the score for the largest of them.

navier-stokes/stepper:
  summary: >-
    From ten frames of a forced flow's vorticity on the unit torus to the next frame, and so to a
    rollout. The score is that of the next 40 frames together.
  data: >-
    Generated by the recipe of Li et al. (2021), and not the same file as theirs, at 64 by 64.
  terms: No outside data.
  limits: >-
    The viscosity is 0.001, the forcing is fixed, and frames are one unit of time apart. It changes only
    the frequencies up to 7, and finer ones stay as they were in the last given frame.
