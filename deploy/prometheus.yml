scrape_configs:
  - job_name: bpfload
    scrape_interval: 15s
    # The labels pod, namespace and container are those of the traced programs, not of bpfload.
    honor_labels: true
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [bpfload]
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: metrics
        action: keep
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: instance
