seed: 0

model:
  target: autoencoder.Autoencoder
  pretrained_checkpoint: null
  params:
    width: 64
    code: 12
    learning_rate: 3e-3
    monitor: val_loss  # keeps the best three

data:
  target: autoencoder.Digits
  params:
    batch_size: 64

lightning:
  trainer:
    max_epochs: 8
    log_every_n_steps: 10
    enable_progress_bar: false
  callbacks:
    metrics_over_trainsteps_checkpoint:  # weights alone, never pruned
      params:
        every_n_train_steps: 40
    batch_logger:
      params:
        batch_frequency: 50
        max_images: 8
