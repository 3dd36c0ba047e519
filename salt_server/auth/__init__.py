"""Certificates, tokens and admission control."""
