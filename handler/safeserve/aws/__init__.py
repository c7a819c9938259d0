"""SageMaker and S3, through boto3."""
