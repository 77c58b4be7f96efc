# R1-V's counting questions on CLEVR-CoGenT. `json_path` is a Hub name, or a path relative to this file.
datasets:
  - json_path: leonardPKU/clevr_cogen_a_train
