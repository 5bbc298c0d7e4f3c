from betahat.cli import run

run()
