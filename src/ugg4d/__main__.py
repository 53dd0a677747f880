from ugg4d.cli.main import run

run()
