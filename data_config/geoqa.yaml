# R1-V's geometry problems from GeoQA. `json_path` is a Hub name, or a path relative to this file.
datasets:
  - json_path: leonardPKU/GEOQA_R1V_Train_8K
