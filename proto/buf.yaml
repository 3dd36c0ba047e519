version: v2
lint:
  use: [STANDARD]
  except: [SERVICE_SUFFIX] # the service is the model's tail, and is called that
