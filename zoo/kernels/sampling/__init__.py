"""Monte Carlo: the twin of any module, as the mean over random networks of finite width."""
