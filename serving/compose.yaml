# Stock TF Serving on a run's export folder, which it watches for new versions:
#   EXPORTS=$PWD/runs/quick/export docker compose -f serving/compose.yaml up
services:
  models:
    image: tensorflow/serving:2.20.0
    init: true  # The server handles no signal, so as process 1 it would ignore SIGTERM.
    entrypoint: tensorflow_model_server
    command:
      - --port=8500
      - --rest_api_port=8501
      - --model_config_file=/models/models.config
      - --model_config_file_poll_wait_seconds=30
      - --monitoring_config_file=/models/monitoring.config
      - --enable_grpc_healthcheck_service
      # No batching: it would merge unrelated requests, which then fail or wait together.
    volumes:
      - ${EXPORTS:?set EXPORTS to the export folder of a run}:/models:ro
    # The server has no authentication, so its ports stay on this machine.
    ports: ["127.0.0.1:8500:8500", "127.0.0.1:8501:8501"]
