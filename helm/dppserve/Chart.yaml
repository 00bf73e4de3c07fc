apiVersion: v2
name: dppserve
description: Replicas of dppserve that keep their datasets, names and jobs in an S3-compatible bucket
version: 0.1.0
