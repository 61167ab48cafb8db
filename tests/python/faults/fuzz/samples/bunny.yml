common: &common
  target: http://127.0.0.1:9/in
  retries: 2
publishers:
  - queueName: parcels
    contentType: json
    confirm: true
    schema: { properties: { kilos: { type: float64 } } }
    identities: [depot]
consumers:
  - queueName: lost
subscribers:
  - <<: *common
    queueName: parcels
    prefetch: 10
    timeout: 2000
    retryDelay: 1000
    backoffStrategy: exponential-random
    deadLetterPolicy: dlq
    deadLetterQueueName: lost
identities:
  - name: depot
    token: "0123456789abcdef"
