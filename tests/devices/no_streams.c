/* at::accelerator::isAccelerator says no, so autograd asks no driver for a stream. */
int _ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE(int type) { return 0; }
