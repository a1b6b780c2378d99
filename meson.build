project(
  'aedfast',
  'c', 'cython',
  license: 'BSD-3-Clause',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'c_std=c11', 'warning_level=2'],
)

py = import('python').find_installation(pure: false)

install_subdir(
  'src/aedfast',
  install_dir: py.get_install_dir(),
  exclude_directories: ['_core', '__pycache__'],
)
subdir('src/aedfast/_core')
