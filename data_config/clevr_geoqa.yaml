# Counting and geometry in about equal parts. docs/data.md lists what an entry can hold.
datasets:
  - json_path: leonardPKU/clevr_cogen_a_train
    sampling_strategy: random:8000
  - json_path: leonardPKU/GEOQA_R1V_Train_8K
