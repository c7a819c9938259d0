"""The code that TorchServe, MMS and SageMaker's toolkits call, inside their worker process."""
