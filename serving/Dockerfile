# Stock TF Serving with a run's exports inside it:
#   docker build -f serving/Dockerfile -t my-models runs/quick/export
FROM tensorflow/serving:2.20.0
COPY . /models
EXPOSE 8500 8501
ENTRYPOINT ["tensorflow_model_server", \
    "--port=8500", "--rest_api_port=8501", \
    "--model_config_file=/models/models.config", \
    "--monitoring_config_file=/models/monitoring.config", \
    "--enable_grpc_healthcheck_service"]
